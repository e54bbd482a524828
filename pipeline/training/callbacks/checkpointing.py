"""Checkpoints that continue under any strategy and on any number of ranks."""

from __future__ import annotations

import logging
import math
import os
import secrets
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks
from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.io import storage
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.checkpoint.format import AVERAGED, WEIGHTS
from pipeline.checkpoint.retention import Keeper
from pipeline.checkpoint.store import CheckpointStore, Claim
from pipeline.checkpoint.writer import CheckpointWriter
from pipeline.config.sections import CheckpointConfig
from pipeline.core.weights import load_matching
from pipeline.runs.state import LoopState
from pipeline.training.callbacks import other_callbacks
from pipeline.training.callbacks.base import StepCallback
from pipeline.training.callbacks.divergence import DivergenceGuard
from pipeline.training.continuing import changes_since, identity_of
from pipeline.training.lightning_module import VideoTextModule

log = logging.getLogger("vidlang")


@dataclass
class OpenStore:
    writer: CheckpointWriter
    identity: dict[str, Any]
    """What a checkpoint records, so that a later job can tell whether it continues the same run."""
    resumed: Checkpoint | None
    """The module has its weights and its loop's state already."""


class ElasticCheckpoint(StepCallback, callbacks.Checkpoint):
    """Saves to `folder` in the background, and has a fit continue from the newest whole checkpoint there.

    The arguments are a recipe's `checkpoint` keys. It also saves when the fit ends or is stopped.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every: int | None = None,
        minutes: float | None = 30,
        keep_last: int = 3,
        keep_best: int = 1,
        keep_every: int | None = None,
        background: bool = True,
    ) -> None:
        self._config = CheckpointConfig(every, minutes, keep_last, keep_best, keep_every, os.fspath(folder), background)
        self._store: OpenStore | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        self._store = self.open(module)
        self._saved_step, self._saved_at, self._is_due = module.state.step, time.monotonic(), False
        self._held_up = 0, False
        self._scores: tuple[int, dict[str, float]] = 0, {}
        resumed = self._store.resumed
        if resumed and module.state.step < module.settings.steps.stop and resumed.is_within_stage(module.state):
            averages = resumed.tensors(AVERAGED) if module.settings.optimizer.average_decay else {}
            kept = resumed.take_moments() | {f"{AVERAGED}/{name}": tensor for name, tensor in averages.items()}
            module.resume_optimizer(kept, resumed.fields["loss_scaler"])

    def open(self, module: VideoTextModule) -> OpenStore:
        cluster, source, config = module.cluster, module.source, self._config
        store = CheckpointStore(storage.absolute(config.folder or ""))
        store.require_shared(cluster)
        if resumed := store.load_newest(cluster, resuming=True):
            changes = list(changes_since(resumed, source.recipe, source.shards).values())
            if list(resumed.loop.stage_steps) != [source.stage]:
                changes.append(f"its stages are {', '.join(resumed.loop.stage_steps)} and not {source.stage} alone")
            if changes:
                raise UserError(f"{resumed.location} is of another run: {'; '.join(changes)}. Use another folder")
            load_matching(module.network, resumed.tensors(WEIGHTS))
            module.continue_from(resumed.loop)
            if cluster.rank == 0:
                log.info(f"continuing from {resumed.location}")
        run_id = resumed.run_id if resumed else secrets.token_hex(6)
        claim = cluster.on_first_rank(lambda: Claim(run_id, str(Path.cwd())))
        store = CheckpointStore(store.location, claim.run_id)
        keeper = Keeper(store, config, claim)
        cluster.on_first_rank(keeper.take_over)
        cluster.on_first_rank(lambda: keeper.go_on_from(module.state.step, "is damaged"))
        identity = identity_of(replace(source.recipe, checkpoint=replace(config, folder=None)), source.shards)
        writer = CheckpointWriter(store, keeper, cluster, _Logging(), config.background)
        return OpenStore(writer, identity | {"id": claim.run_id}, resumed)

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._store and self._store.resumed:
            raise UserError(f"ckpt_path is given, and ElasticCheckpoint would continue {self._store.resumed.location}")

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if self._store is None:
            return
        if resumed := self._store.resumed:
            within_stage = module.state.step > module.settings.steps.start
            other_callbacks.restore(trainer, module, resumed, within_stage)
        self._store.resumed = None
        other_callbacks.require_storable(trainer, module)

    def numbers_to_sum(self, module: Any) -> dict[str, float]:
        if self._store is None:
            return {}
        minutes = self._config.minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return {"save_overdue": overdue, "save_failed": self._store.writer.failed}

    def on_step_end(self, trainer: Trainer, module: VideoTextModule) -> None:
        if self._store is None:
            return
        if module.summed("save_failed"):
            self._store.writer.wait()
        self._is_due |= bool(module.summed("save_overdue")) or _falls_on(module, self._config.every)
        # A step's checkpoint is taken in its last hook, so that it holds what other callbacks made of that step.
        if not (_validation_follows(trainer) or _epoch_ends(trainer, module)):
            self._save_if_due(trainer, module)

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        if self._store:
            self._store.writer.wait()  # Loader workers are about to be forked, which is unsafe while a thread writes.

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self._store and module.is_between_steps and not trainer.sanity_checking:
            self._scores = module.state.step, module.validation_result.scores
            self._is_due |= bool(self._config.keep_best)
            if not _epoch_ends(trainer, module):
                self._save_if_due(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if self._store and module.is_between_steps:
            self._save_if_due(trainer, module, ends_fit=trainer.current_epoch + 1 == trainer.max_epochs)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.close()

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.close()  # A save that was under way is worth finishing.

    def close(self) -> None:
        store, self._store = self._store, None
        if store:
            store.writer.wait()

    def holds_back(self, module: VideoTextModule) -> bool:
        """Whether the last save still waits for its store, and this step need not wait for it. All ranks must ask."""
        if self._store is None or self._must_save(module.trainer, module):
            return False
        if self._held_up[0] != module.state.step:
            self._held_up = module.state.step, bool(module.cluster.sum(self._store.writer.is_held_up())[0])
        return self._held_up[1]

    def _must_save(self, trainer: Trainer, module: VideoTextModule) -> bool:
        ends = trainer.should_stop or module.state.step >= trainer.max_steps
        return ends or _falls_on(module, self._config.keep_every)

    @torch.no_grad()
    def _save_if_due(self, trainer: Trainer, module: VideoTextModule, ends_fit: bool = False) -> None:
        store, state, source = self._store, module.state, module.source
        if store is None or state.step == self._saved_step:
            return
        if not (ends_fit or self._must_save(trainer, module) or (self._is_due and not self.holds_back(module))):
            return
        stops_early = trainer.should_stop and not module.stop_reasons and state.step < module.settings.steps.stop
        module.confirm_step(is_last=stops_early)
        if not any(isinstance(one, DivergenceGuard) for one in module.step_callbacks):
            _note_health(state, module.last_step.gradient_norm)
        state.stopped_early = stops_early
        scores = self._scores[1] if self._scores[0] == state.step else {}
        fields = {
            "loop": asdict(state),
            "stage": source.stage,
            "loss_scaler": module.parallelism.loss_scaler(),
            "validation": scores,
            "merit": source.validation.task.merit(scores) if source.validation and scores else None,
            "model": source.model.spec.to_dict(),
            "run": store.identity,
        }

        def snapshot() -> dict[str, Tensor]:
            return module.parallelism.snapshot(module.network, module.adam) | other_callbacks.snapshot(trainer, module)

        store.writer.save(state.step, snapshot, fields, source.model.tokenizer.definition)
        self._saved_step, self._saved_at, self._is_due = state.step, time.monotonic(), False
        module.show_progress()


class _Logging:
    def saved(self, location: str, state: LoopState) -> None:
        log.info(f"saved {location}")

    def save_is_waiting(self, step: int, why: str) -> None:
        log.warning(f"the checkpoint of step {step} is waiting for its store: {why}. Training goes on meanwhile")


def _falls_on(module: VideoTextModule, every: int | None) -> bool:
    return every is not None and module.state.step % every == 0


def _note_health(state: LoopState, gradient_norm: float) -> None:
    """An old checkpoint is deleted only once a later step is known to be healthy."""
    if math.isfinite(gradient_norm):
        state.healthy_step = state.step
    state.bad_steps = int(state.healthy_step < state.step)


def _validation_follows(trainer: Trainer) -> bool:
    loop: Any = trainer.fit_loop
    return bool(trainer.num_val_batches) and loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def _epoch_ends(trainer: Trainer, module: VideoTextModule) -> bool:
    """Lightning also ends one when a fit is interrupted, which an unbroken run would not."""
    stops = trainer.should_stop or module.state.step >= trainer.max_steps
    return trainer.is_last_batch or (stops and not module.stop_reasons)
