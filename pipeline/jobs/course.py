"""A job's way from its first checkpoint to its last: stage after stage, back after a divergence, and how it ended."""

from __future__ import annotations

import gc
import logging
import os
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

from datamodules.core.errors import StorageOutage, VidlangError
from pipeline.checkpoint.checkpoint import Checkpoint, LoadedCheckpoint
from pipeline.checkpoint.retention import Keeper
from pipeline.checkpoint.store import CheckpointStore, Claim
from pipeline.checkpoint.writer import CheckpointWriter
from pipeline.core.devices import keep_freed_memory
from pipeline.distributed.cluster import Cluster
from pipeline.distributed.watchdog import WITH_OTHER_RANKS, Trouble, Watchdog
from pipeline.jobs.extras import Extras
from pipeline.jobs.preflight import Preflight
from pipeline.jobs.reporting import Reporter
from pipeline.jobs.rollback import roll_back
from pipeline.jobs.run import Run
from pipeline.jobs.stage import fit_stage
from pipeline.runs.run_folder import RunFolder
from pipeline.tracking import JOURNAL_NAME, Tracker
from pipeline.training.callbacks.divergence import Divergence
from pipeline.training.callbacks.skips import BadRecordLimit
from pipeline.training.continuing import identity_of

log = logging.getLogger("vidlang")

_LOST_CONTACT = r"Connection (closed|reset) by peer|gloo/transport/.*(Broken pipe|Socket (unexpectedly )?closed)"
_TRACKER_SECONDS = 600
"""Opening and closing W&B have time limits of their own, which are shorter."""


@dataclass(frozen=True)
class TrainResult:
    step: int
    total_steps: int
    scores: dict[str, float]
    """From the last validation."""

    @property
    def finished(self) -> bool:
        """False if a signal stopped the job first. The same call then continues the run."""
        return self.step >= self.total_steps


class Course:
    """Every rank has one and makes the same calls. Making it changes nothing, and may still refuse the job."""

    def __init__(
        self,
        folder: RunFolder,
        store: CheckpointStore,
        claim: Claim,
        cluster: Cluster,
        watchdog: Watchdog,
        begin_at: Callable[[Checkpoint | None], Preflight],
        facts: dict[str, Any],
        extras: Extras,
    ) -> None:
        """`begin_at` gives the model and state that follow from a checkpoint, or from none."""
        self._folder, self._begin_at, self._facts = folder, begin_at, facts
        self._checkpoint = store.load_newest(cluster, resuming=True)
        self._began_afresh = self._checkpoint is None
        self._preflight = preflight = begin_at(self._checkpoint)
        self._model, recipe, state = preflight.model, preflight.recipe, preflight.state
        state.rollbacks = max(state.rollbacks, list(claim.rollbacks), key=len)
        self._tracker = Tracker(recipe.wandb)
        reporter = Reporter(folder if cluster.rank == 0 else None, self._tracker, extras.loggers)
        keeper = Keeper(store, recipe.checkpoint, claim)
        self._run = Run(
            recipe=recipe,
            folder=folder.path,
            state=state,
            cluster=cluster,
            reporter=reporter,
            store=store,
            keeper=keeper,
            writer=CheckpointWriter(store, keeper, cluster, reporter, recipe.checkpoint.background),
            watchdog=watchdog,
            validation=preflight.validation,
            identity=identity_of(recipe, preflight.shards) | {"id": claim.run_id},
            extras=extras,
            bad_records=BadRecordLimit(recipe.trainer.max_skip_rate, reporter.skipped_records),
        )

    def follow(self) -> TrainResult:
        run, state, checkpoint = self._run, self._run.state, self._checkpoint
        if checkpoint and state.step == state.total_steps:
            run.scores = checkpoint.fields["validation"]
            if not checkpoint.is_healthy:  # Only version 1 could end so.
                reason = f"{state.bad_steps} steps in a row were not finite, up to step {state.step}"
                run.divergence = Divergence(reason, state.step, state.position)
            elif run.cluster.on_first_rank(self._tidy_finished_run):
                how = "go on, add --extend" if state.stopped_early else "lengthen it, add --extend and a larger --steps"
                log.info(f"the run is complete at step {state.step}; to {how}")
                return TrainResult(state.step, state.total_steps, run.scores)
        del checkpoint
        run.watchdog.feed(_TRACKER_SECONDS)
        run.cluster.on_first_rank(self._open)
        run.watchdog.report = self._report_trouble
        keep_freed_memory(run.cluster.device)
        try:
            self._train()
        except BaseException as error:
            run.watchdog.feed(_TRACKER_SECONDS)
            self._report_failure(error)
            self._tracker.close(failed=True, preempted=isinstance(error, StorageOutage))
            raise
        run.watchdog.feed(_TRACKER_SECONDS)
        if run.stopped:
            run.reporter.event("stopped", "a signal or the end of its log asked for it", step=state.step)
        elif state.stopped_early:
            message = f"{_who_stopped(run.extras.callbacks)} ended it at step {state.step} of {state.planned_steps}"
            if run.cluster.rank == 0:
                log.info(f"the run is complete: {message}")
            run.reporter.event("finished", message, step=state.step, early=True)
        else:
            run.reporter.event("finished", "all steps are done", step=state.step)
        # The other ranks wait for this, because a launcher ends them all as soon as one exits.
        run.cluster.on_first_rank(lambda: self._tracker.close(failed=False, preempted=run.stopped))
        return TrainResult(state.step, state.total_steps, run.scores)

    def _train(self) -> None:
        run, state = self._run, self._run.state
        while run.divergence or state.step < state.total_steps:
            run.watchdog.allow_long_work()
            if run.divergence:
                self._go_back(run.divergence)
            elif state.step != (self._checkpoint.step if self._checkpoint else 0):
                # From the checkpoint, exactly as a job restarted at this point would.
                within_stage = state.step > state.stage_of(state.step)[1].start
                self._checkpoint = LoadedCheckpoint.read(run.store.location_of(state.step), run.cluster, within_stage)
                self._model = self._checkpoint.model(averaged=False)
            if self._checkpoint and not self._checkpoint.is_within_stage(state):
                self._checkpoint.moments.clear()
            state.skip_records()
            try:
                fit_stage(run, self._model, self._checkpoint, self._preflight.shards, self._preflight.reader)
            finally:
                run.writer.wait()  # Also after a failure: a save that was under way is worth finishing.
            gc.collect()  # The Trainer's cycles hold the stage's device memory.
            if run.stopped:
                return

    def _go_back(self, divergence: Divergence) -> None:
        run = self._run
        self._checkpoint, rollbacks = roll_back(run, divergence, self._began_afresh)
        self._preflight = self._begin_at(self._checkpoint)
        self._model, run.divergence = self._preflight.model, None
        vars(run.state).update(vars(self._preflight.state), rollbacks=rollbacks)  # In place, as callbacks hold it.
        run.cluster.on_first_rank(lambda: run.reporter.rewind(run.state))

    def _tidy_finished_run(self) -> bool:
        """False if the last job did not live to report the end, which is then still to do."""
        run, events = self._run, self._folder.journal.read()
        if events and events[-1]["event"] != "finished":
            return False
        run.keeper.take_over()
        run.keeper.go_on_from(run.state.step, "is damaged")
        run.keeper.prune(run.state)
        if (self._folder.path / JOURNAL_NAME).exists():  # W&B may have been out of reach when the run ended.
            run.watchdog.feed(_TRACKER_SECONDS)
            self._tracker.open(self._folder.path, run.identity["id"], run.recipe.to_dict())
            self._tracker.close(failed=False)
        return True

    def _open(self) -> None:
        """Rank 0's first writes, made only once nothing can be refused any more."""
        run, preflight, folder, state = self._run, self._preflight, self._folder, self._run.state
        preflight.check()
        run.reporter.rewind(state)
        for line in preflight.describe():
            log.info(line)
        if self._checkpoint is not None:
            log.info(f"continuing from {self._checkpoint.location}")
        if (expected := folder.journal.latest("checkpoint")) and expected != state.step:
            log.warning(f"the run's last checkpoint was that of step {expected}, and it goes on from step {state.step}")
        ranks, recipe = preflight.world_size, run.recipe.to_dict()
        facts = {"checkpoints": run.store.location, "stage_steps": state.stage_steps, "ranks": ranks}
        folder.write_config(recipe, self._facts | facts)
        run.keeper.take_over()
        run.keeper.note_rollbacks(state.rollbacks)
        earlier = folder.journal.read()
        message = f"from step {state.step}" + (f", after {_ending(earlier)}" if earlier else "")
        where: dict[str, Any] = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
        }
        run.reporter.event("started", message, run_id=run.identity["id"], checkpoint=state.step, **where)
        run.keeper.go_on_from(state.step, "is damaged")
        run.keeper.prune(state)
        self._tracker.open(folder.path, run.identity["id"], recipe)
        if earlier or state.step:
            self._tracker.alert("Restarted", f"The job started again {message}")

    def _report_trouble(self, trouble: Trouble, message: str) -> None:
        """From a thread of the watchdog's. Unless it is a stall, the process ends afterwards."""
        run = self._run
        if trouble == "stall":
            log.warning(message)
            run.reporter.event("stall", message, alert="Stalled")
        elif run.cluster.rank == 0:
            run.reporter.event(trouble, message, alert="Timed out" if trouble == "failed" else None)
            self._tracker.close(failed=True, preempted=True)
        elif WITH_OTHER_RANKS not in message:
            self._note_from_this_rank(message)

    def _report_failure(self, error: BaseException) -> None:
        is_ours, text = isinstance(error, VidlangError), " ".join(str(error).split())
        lost_contact = not is_ours and re.search(_LOST_CONTACT, text)
        message = text if is_ours else f"{type(error).__name__}: {text[:500]}"
        if self._run.cluster.rank == 0:
            message = "lost contact with another rank, which was killed or has failed" if lost_contact else message
            self._run.reporter.event("failed", message, alert="Failed", step=self._run.state.step)
        elif not (lost_contact or getattr(error, "on_every_rank", False)):
            self._note_from_this_rank(message)

    def _note_from_this_rank(self, message: str) -> None:
        """Rank 0 will only know that it lost contact."""
        if self._folder.journal.path.exists():
            self._folder.journal.add("failed", self._run.state.step, f"rank {self._run.cluster.rank}: {message}")


def _who_stopped(callbacks: Sequence[Callback]) -> str:
    is_early_stopping = any(isinstance(one, EarlyStopping) and one.stopping_reason_message for one in callbacks)
    return "EarlyStopping" if is_early_stopping else "a callback"


def _ending(events: list[dict[str, Any]]) -> str:
    last = events[-1]
    if last["event"] in ("stopped", "finished", "failed"):
        return f"the last job {last['event']} at step {last['step']}: {last['message']}"
    return "the last job was killed"
