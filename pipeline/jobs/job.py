"""`train`: one job on a run folder, which starts the run or continues it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, nearest_existing
from datamodules.core.redaction import without_secrets
from datamodules.io import outages, storage
from datamodules.shards.shardset import ShardSet
from pipeline.checkpoint import ownership
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.checkpoint.state import DamagedCheckpoint
from pipeline.checkpoint.store import CheckpointStore, Claim
from pipeline.config.schema import Recipe
from pipeline.core.devices import Precision, pick_device
from pipeline.distributed.cluster import Cluster, outlast_suspension
from pipeline.distributed.watchdog import Watchdog
from pipeline.hub.exporting import Location, find_model, load_together
from pipeline.jobs.course import Course, TrainResult
from pipeline.jobs.extras import Extras
from pipeline.jobs.preflight import Preflight
from pipeline.jobs.stage import quiet_lightning
from pipeline.models.common.base import TRAINING_ONLY_KEYS
from pipeline.models.common.saved_model import SavedModel
from pipeline.runs.run_folder import CONFIG_NAME, RunFolder, require_on_disk
from pipeline.runs.state import LoopState
from pipeline.training.assembly import checked_reader, training_precision, validation_for
from pipeline.training.continuing import changes_since, continued_state, require_one_run
from pipeline.training.starting import adopted_model, initialised_model, new_model, recipe_for, resized_model

_JOINING_MARGIN_SECONDS = 120
"""So that torch, whose message says which ranks are missing, gives up first."""
_REBUILDING_KEYS = (
    *("model.", "lora."),
    *("video.features", "video.backbone", "video.weights", "video.size", "video.window"),
)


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
    start_over: bool = False,
) -> TrainResult:
    """Train `recipe` with dotted `overrides` in the run folder `out`, continuing from its newest checkpoint.

    Under torchrun, every rank makes this same call. `init` gives a new run its first weights. With `start_over`, a run
    whose checkpoints are lost begins again at step 0, and its old files are set aside.
    """
    resolved = recipe_for(recipe, overrides, init, out)
    return Job(resolved, shards, out, val_shards, init, allow_changes, extend, start_over).run(callbacks)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    shards: Location
    out: Location
    val_shards: Location | None = None
    init: Location | None = None
    allow_changes: bool = False
    extend: bool = False
    start_over: bool = False

    def __post_init__(self) -> None:
        require_on_disk(self.out)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.out).expanduser().resolve())

    @property
    def store(self) -> CheckpointStore:
        return CheckpointStore(storage.absolute(self.recipe.checkpoint.folder or str(self.folder.path / "checkpoints")))

    def dry_run(self, world_size: int, on_gpus_elsewhere: bool = False) -> list[str]:
        """Make every check that a job of `world_size` ranks would, change nothing, and describe the job."""
        self._check_cluster(world_size)
        self._extras(())
        shards, val_shards = self._open_shards(verify=True)
        make_writable_folder(nearest_existing(self.folder.path))
        trainer = self.recipe.trainer
        if on_gpus_elsewhere:
            precision = "bf16" if trainer.precision == "auto" else trainer.precision
        else:
            precision = training_precision(trainer, pick_device(trainer.accelerator))
        store = CheckpointStore(self.store.location, self._claim(shards).run_id)
        checkpoint = None
        with suppress(DamagedCheckpoint) if self.start_over else nullcontext():
            checkpoint = store.newest_whole()
        if not self.start_over:
            ownership.require_nothing_lost(self.folder, store)
        initial = None if checkpoint or self.init is None else find_model(self.init).model()
        preflight = self._preflight(shards, val_shards, checkpoint, initial, world_size, precision)
        preflight.check()
        return [*preflight.describe(), f"the job would start from step {preflight.state.step}"]

    def set_lost_run_aside(self) -> None:
        """What `start_over` asks for, done ahead of a job that is not to be given that flag."""
        with self.folder.locked():
            ownership.start_over(self.folder, self.store, self._claim(self._open_shards(verify=False)[0]))

    def run(self, callbacks: Sequence[Callback] = (), watchdog: Watchdog | None = None) -> TrainResult:
        trainer, folder = self.recipe.trainer, self.folder
        watchdog = watchdog or Watchdog(trainer.timeout_seconds)
        with watchdog.watching(), quiet_lightning(), _waiting_out(trainer.outage_seconds), ExitStack() as stack:
            if (folder.path / CONFIG_NAME).exists():  # Then its stores have answered before.
                stack.enter_context(storage.patiently())
            watchdog.feed(trainer.timeout_seconds + _JOINING_MARGIN_SECONDS)
            cluster = Cluster.join(trainer.accelerator, trainer.timeout_seconds, always_group=trainer.strategy != "ddp")
            outlast_suspension()
            watchdog.allow_long_work()
            cluster.on_every_rank(lambda: self._check_cluster(cluster.world_size))
            extras = cluster.on_every_rank(lambda: self._extras(callbacks))
            # The ranks share the work of indexing tars that have no index.
            shards, val_shards = cluster.on_every_rank(lambda: self._open_shards(verify=cluster.rank == 0))
            require_one_run(cluster, self.recipe, shards)
            cluster.on_first_rank(lambda: stack.enter_context(folder.locked()))
            claim = cluster.on_first_rank(lambda: self._claim_to_run(shards))
            store = CheckpointStore(self.store.location, claim.run_id)
            store.require_shared(cluster)
            precision = training_precision(trainer, cluster.device)

            def begin_at(checkpoint: Checkpoint | None) -> Preflight:
                initial = None if checkpoint or self.init is None else load_together(self.init, cluster)
                preflight = cluster.on_every_rank(
                    lambda: self._preflight(shards, val_shards, checkpoint, initial, cluster.world_size, precision)
                )
                if checkpoint is None:  # First weights that are computed from data could differ between hosts.
                    cluster.take_first_ranks(preflight.model.weights.values())
                return preflight

            course = Course(folder, store, claim, cluster, watchdog, begin_at, self._facts(), extras)
            stack.enter_context(storage.patiently())
            return course.follow()

    def _check_cluster(self, world_size: int) -> None:
        for stage in self.recipe.stage_steps():
            self.recipe.plan(stage, world_size)
        trainer = self.recipe.trainer
        if world_size % (trainer.shard_size or 1):
            raise UserError(f"{world_size} ranks do not divide into sets of trainer.shard_size {trainer.shard_size}")
        if trainer.strategy == "deepspeed":
            from pipeline.training.parallelism.zero import require_deepspeed

            require_deepspeed()

    def _extras(self, callbacks: Sequence[Callback]) -> Extras:
        return Extras.of(self.recipe, self.folder.path, callbacks, validates=self.val_shards is not None)

    def _open_shards(self, verify: bool) -> tuple[ShardSet, ShardSet | None]:
        shards, val_shards = ShardSet(self.shards), None if self.val_shards is None else ShardSet(self.val_shards)
        for opened in (shards, val_shards):
            if verify and opened is not None:
                opened.require_whole()
        return shards, val_shards

    def _claim(self, shards: ShardSet) -> Claim:
        steps = sum(self.recipe.stage_steps().values())
        return ownership.claim_for(
            self.folder, self.store, steps, lambda checkpoint: bool(changes_since(checkpoint, self.recipe, shards))
        )

    def _claim_to_run(self, shards: ShardSet) -> Claim:
        if self.start_over:
            ownership.start_over(self.folder, self.store, self._claim(shards))
        claim = self._claim(shards)
        ownership.require_nothing_lost(self.folder, CheckpointStore(self.store.location, claim.run_id))
        return claim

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
        reader = checked_reader(recipe, model, shards)
        validation = None if val_shards is None else validation_for(recipe, model, val_shards)
        return Preflight(recipe, model, shards, reader, validation, state, self.store.location, world_size, precision)

    def _continued_model(self, checkpoint: Checkpoint, shards: ShardSet) -> SavedModel:
        changed = changes_since(checkpoint, self.recipe, shards).keys() - {f"model.{key}" for key in TRAINING_ONLY_KEYS}
        if any(key.startswith(_REBUILDING_KEYS) for key in changed):
            return resized_model(checkpoint.model(averaged=False), self.recipe, shards)
        same_task = not any(key.startswith(("task", "stages.", "shards")) for key in changed)
        return adopted_model(checkpoint.model(averaged=False), self.recipe, shards, same_task)

    def _facts(self) -> dict[str, Any]:
        paths = {"shards": self.shards, "val_shards": self.val_shards, "init": self.init}
        return {name: path and without_secrets(os.fspath(path)) for name, path in paths.items()} | {
            "versions": _versions()
        }


@contextmanager
def _waiting_out(seconds: float | None) -> Iterator[None]:
    before = os.environ.get(outages.SECONDS_VARIABLE)
    os.environ[outages.SECONDS_VARIABLE] = str(outages.outage_seconds() if seconds is None else seconds)
    try:
        yield
    finally:
        del os.environ[outages.SECONDS_VARIABLE]
        os.environ.update({} if before is None else {outages.SECONDS_VARIABLE: before})


def _versions() -> dict[str, str]:
    versions = {}
    for package in ("vidlang", "torch", "lightning", "deepspeed", "numpy", "av", "timm", "transformers"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
