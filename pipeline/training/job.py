"""`train`: one job on a run folder, which starts the run or continues it."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from datamodules.errors import UserError
from datamodules.files import make_writable_folder
from datamodules.shards import storage
from datamodules.shards.shardset import ShardSet
from pipeline.config.recipe import Recipe
from pipeline.devices import Precision, keep_freed_memory, pick_device
from pipeline.exporting import Location, find_model, load_together
from pipeline.models.base import TRAINING_ONLY_KEYS
from pipeline.models.registry import find_architecture
from pipeline.saved_model import SavedModel
from pipeline.tasks.evaluation import Evaluation
from pipeline.tasks.tuning import task_on
from pipeline.training.checkpoint_store import Checkpoint, CheckpointStore, LoadedCheckpoint
from pipeline.training.checkpoint_writer import CheckpointWriter
from pipeline.training.cluster import Cluster
from pipeline.training.continuing import changes_since, continued_state, identity_of, require_one_run
from pipeline.training.optimizer import check_scales
from pipeline.training.preflight import Preflight
from pipeline.training.reporting import Reporter
from pipeline.training.run_folder import RunFolder
from pipeline.training.stage import fit_stage, quiet_lightning, training_precision
from pipeline.training.starting import adopted_model, initialised_model, new_model, recipe_for, resized_model
from pipeline.training.state import LoopState
from pipeline.training.supervisor import Run
from pipeline.training.tracing import Tracer
from pipeline.training.tracking import Tracker
from pipeline.training.watchdog import Watchdog
from pipeline.video_input import open_reader

log = logging.getLogger("vidlang")

_REBUILDING_KEYS = ("model.", "video.features", "video.backbone", "video.weights", "video.size", "video.window")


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


def train(
    recipe: Location,
    shards: Location,
    out: Location,
    overrides: Mapping[str, Any] | None = None,
    *,
    val_shards: Location | None = None,
    init: Location | None = None,
    allow_changes: bool = False,
    extend: bool = False,
    callbacks: Sequence[Callback] = (),
) -> TrainResult:
    """Train `recipe` with dotted `overrides` in the run folder `out`, continuing from its newest checkpoint.

    Under torchrun, every rank makes this same call. `init` gives a new run its first weights.
    """
    job = Job(recipe_for(recipe, overrides, init, out), shards, out, val_shards, init, allow_changes, extend)
    return job.run(callbacks)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    shards: Location
    out: Location
    val_shards: Location | None = None
    init: Location | None = None
    allow_changes: bool = False
    extend: bool = False

    def __post_init__(self) -> None:
        if storage.is_remote(os.fspath(self.out)):
            raise UserError("--out must be a folder on disk; keep checkpoints at a URL with --checkpoint.folder URL")

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.out).expanduser().resolve())

    @property
    def store(self) -> CheckpointStore:
        return CheckpointStore(storage.absolute(self.recipe.checkpoint.folder or str(self.folder.path / "checkpoints")))

    def dry_run(self, world_size: int, on_gpus_elsewhere: bool = False) -> list[str]:
        """Make every check that a job of `world_size` ranks would, change nothing, and describe the job."""
        self._check_cluster(world_size)
        shards, val_shards = self._open_shards(verify=True)
        nearest = next(path for path in (self.folder.path, *self.folder.path.parents) if path.exists())
        make_writable_folder(nearest)
        trainer = self.recipe.trainer
        if on_gpus_elsewhere:
            precision = "bf16" if trainer.precision == "auto" else trainer.precision
        else:
            precision = training_precision(trainer, pick_device(trainer.accelerator))
        self._require_same_store()
        checkpoint = self.store.newest_whole()
        initial = None if checkpoint or self.init is None else find_model(self.init).model()
        preflight = self._preflight(shards, val_shards, checkpoint, initial, world_size, precision)
        preflight.check()
        return [*preflight.describe(), f"the job would start from step {preflight.state.step}"]

    def run(self, callbacks: Sequence[Callback] = ()) -> TrainResult:
        trainer = self.recipe.trainer
        watchdog = Watchdog(trainer.timeout_seconds)
        with watchdog.watching(), quiet_lightning(), ExitStack() as lock:
            cluster = Cluster.join(trainer.accelerator, trainer.timeout_seconds, always_group=trainer.strategy != "ddp")
            cluster.on_every_rank(lambda: self._check_cluster(cluster.world_size))
            # Rank 0 goes first, so that tars without an index are scanned once and not by every rank.
            opened = cluster.on_every_rank(lambda: self._open_shards(verify=True) if cluster.rank == 0 else None)
            shards, val_shards = cluster.on_every_rank(lambda: opened or self._open_shards(verify=False))
            require_one_run(cluster, self.recipe, shards)
            cluster.on_first_rank(lambda: lock.enter_context(self.folder.locked()))
            cluster.on_first_rank(self._require_same_store)
            self.store.require_shared(cluster)
            checkpoint = self.store.load_newest(cluster, resuming=True)
            initial = None if checkpoint or self.init is None else load_together(self.init, cluster)
            precision = training_precision(trainer, cluster.device)
            preflight = cluster.on_every_rank(
                lambda: self._preflight(shards, val_shards, checkpoint, initial, cluster.world_size, precision)
            )
            initial = None  # Freed, as the model may hold copies of its weights.
            if checkpoint is None:  # First weights that are computed from data could differ between hosts.
                cluster.take_first_ranks(preflight.model.weights.values())
            state = preflight.state
            if checkpoint is None or state.step < state.total_steps:
                return self._train(preflight, checkpoint, cluster, watchdog, callbacks)
            cluster.on_first_rank(lambda: self.store.prune(self.recipe.checkpoint))
            log.info(f"the run is complete at step {state.step}; to lengthen it, add --extend and a larger --steps")
            return TrainResult(state.step, state.total_steps, checkpoint.fields["validation"])

    def _train(
        self,
        preflight: Preflight,
        checkpoint: LoadedCheckpoint | None,
        cluster: Cluster,
        watchdog: Watchdog,
        callbacks: Sequence[Callback],
    ) -> TrainResult:
        model, state, tracker = preflight.model, preflight.state, Tracker(self.recipe.wandb)
        run_id, known_skips = cluster.on_first_rank(lambda: self._open_run(preflight, checkpoint, tracker))
        run = Run(
            recipe=self.recipe,
            spec=model.spec,
            tokenizer=model.tokenizer,
            state=state,
            cluster=cluster,
            reporter=Reporter(self.folder if cluster.rank == 0 else None, tracker, known_skips),
            writer=CheckpointWriter(self.store, self.recipe.checkpoint, cluster, tracker.log_checkpoint),
            watchdog=watchdog,
            validation=preflight.validation,
            identity=identity_of(self.recipe, preflight.shards) | {"id": run_id},
        )
        if (traced := self.recipe.trainer.profile_step) and cluster.rank == 0:
            callbacks = [*callbacks, Tracer(state, traced, self.folder.path)]
        if checkpoint and not checkpoint.is_within_stage(state):
            checkpoint.moments.clear()
        keep_freed_memory(cluster.device)
        try:
            while True:
                try:
                    fit_stage(run, model, checkpoint, preflight.shards, preflight.reader, known_skips, callbacks)
                finally:
                    run.writer.wait()  # Also after a failure: a save that was under way is worth finishing.
                watchdog.rest()
                gc.collect()  # The Trainer's cycles hold the stage's device memory.
                if run.stopped or state.step == state.total_steps:
                    break
                # The next stage starts from the checkpoint, exactly as a job restarted at this point would.
                checkpoint = LoadedCheckpoint.read(self.store.location_of(state.step), cluster)
                model = checkpoint.model()
        except BaseException:
            tracker.close(failed=True)
            raise
        # The other ranks wait for this, because a launcher ends them all as soon as one exits.
        cluster.on_first_rank(lambda: tracker.close(failed=False))
        return TrainResult(state.step, state.total_steps, run.scores)

    def _check_cluster(self, world_size: int) -> None:
        for stage in self.recipe.stage_steps():
            self.recipe.plan(stage, world_size)
        trainer = self.recipe.trainer
        if world_size % (trainer.shard_size or 1):
            raise UserError(f"{world_size} ranks do not divide into sets of trainer.shard_size {trainer.shard_size}")
        if trainer.strategy == "deepspeed":
            from pipeline.training.zero import require_deepspeed

            require_deepspeed()

    def _open_shards(self, verify: bool) -> tuple[ShardSet, ShardSet | None]:
        shards, val_shards = ShardSet(self.shards), None if self.val_shards is None else ShardSet(self.val_shards)
        for opened in (shards, val_shards):
            if verify and opened is not None:
                opened.require_whole()
        return shards, val_shards

    def _require_same_store(self) -> None:
        """Refuse to start afresh in an empty store while the run has checkpoints in another."""
        store, config = self.store, self.folder.read_config()
        if config and (earlier := config["run"]["checkpoints"]) != store.location and not store.steps():
            moved_with_run = not config["checkpoint"]["folder"] and not self.recipe.checkpoint.folder
            if not moved_with_run and CheckpointStore(earlier).steps():
                raise UserError(f"this run keeps its checkpoints in {earlier}; add --checkpoint.folder {earlier}")

    def _preflight(
        self,
        shards: ShardSet,
        val_shards: ShardSet | None,
        checkpoint: Checkpoint | None,
        initial: SavedModel | None,
        world_size: int,
        precision: Precision,
    ) -> Preflight:
        recipe = self.recipe
        if checkpoint is None:
            state = LoopState(recipe.stage_steps())
            model = new_model(recipe, shards) if initial is None else initialised_model(initial, recipe, shards)
        else:
            state = continued_state(checkpoint, recipe, shards, self.allow_changes, self.extend)
            model = self._continued_model(checkpoint, shards)
        for stage in recipe.stages.values():
            check_scales(stage, model.weights)
        reader = open_reader(model.spec, shards)
        find_architecture(recipe.architecture).check_shards(recipe, shards)
        validation = None
        if val_shards is not None:
            workers, deadline = recipe.trainer.workers, recipe.trainer.decode_deadline
            val_reader = open_reader(model.spec, val_shards)
            task = task_on(model, recipe.task.name if recipe.task else "retrieval", val_shards, {}, workers)
            validation = Evaluation(task, val_shards, val_reader, workers, deadline=deadline, quick=True)
        return Preflight(recipe, model, shards, reader, validation, state, self.store.location, world_size, precision)

    def _continued_model(self, checkpoint: Checkpoint, shards: ShardSet) -> SavedModel:
        changed = changes_since(checkpoint, self.recipe, shards).keys() - {f"model.{key}" for key in TRAINING_ONLY_KEYS}
        if any(key.startswith(_REBUILDING_KEYS) for key in changed):
            return resized_model(checkpoint.model(), self.recipe, shards)
        same_task = not any(key.startswith(("task", "stages.", "shards")) for key in changed)
        return adopted_model(checkpoint.model(), self.recipe, shards, same_task)

    def _open_run(
        self, preflight: Preflight, checkpoint: Checkpoint | None, tracker: Tracker
    ) -> tuple[str, dict[tuple[int, str], str]]:
        """Rank 0's first writes, made only once nothing can be refused any more."""
        folder, store, recipe, state = self.folder, self.store, self.recipe, preflight.state
        preflight.check()
        for line in preflight.describe():
            log.info(line)
        if checkpoint is not None:
            log.info(f"continuing from {checkpoint.location}")
        facts = {
            "shards": os.fspath(self.shards),
            "val_shards": self.val_shards and os.fspath(self.val_shards),
            "init": self.init and os.fspath(self.init),
            "checkpoints": store.location,
            "stage_steps": state.stage_steps,
            "ranks": preflight.world_size,
            "versions": _versions(),
        }
        folder.write_config(recipe.to_dict(), facts)
        run_id = folder.run_id(checkpoint.fields["run"]["id"] if checkpoint else None)
        known_skips = folder.rewind(state.step, state.position)
        store.prune(recipe.checkpoint)
        tracker.open(folder.path, run_id, recipe.to_dict())
        return run_id, known_skips


def _versions() -> dict[str, str]:
    versions = {}
    for package in ("vidlang", "torch", "lightning", "deepspeed", "numpy", "av", "timm", "transformers"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
