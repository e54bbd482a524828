"""What a job will do and need, worked out before its first step."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from datamodules.batches.clip_readers import ClipReader
from datamodules.core.errors import UserError
from datamodules.core.files import nearest_existing
from datamodules.io import cache, storage
from datamodules.shards.ordering.order import WINDOW_SHARDS, RecordOrder
from datamodules.shards.shardset import ShardSet
from pipeline.config.schema import Recipe
from pipeline.core.devices import Precision
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import source_of
from pipeline.runs.state import LoopState
from pipeline.tasks.evaluation import Evaluation

log = logging.getLogger("vidlang")


@dataclass(frozen=True)
class Preflight:
    recipe: Recipe
    model: SavedModel
    shards: ShardSet
    reader: ClipReader
    validation: Evaluation | None
    state: LoopState
    checkpoints: str
    world_size: int
    precision: Precision

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.model.weights.values())

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.parameters  # Weights and two moments, in fp32.

    def check(self) -> None:
        self._check_disk()
        self._check_cache()
        largest = max(self.recipe.stages[name].global_batch_size for name in self.state.stage_steps)
        if len(self.shards) < largest:
            log.warning(
                f"the shards hold {len(self.shards)} records, fewer than a batch of {largest}. Records repeat within a "
                "step and can be their own negatives"
            )

    def memory_bytes(self) -> dict[str, float]:
        """An estimate of weights, gradients and moments on each device, under each strategy. Activations add to it."""
        ranks, shard_size = self.world_size, self.recipe.trainer.shard_size or self.world_size
        stored, master = (4, 4) if self.precision == "fp32" else (2, 4)
        optimiser = 0 if self.recipe.trainer.offload else (master + 8) / ranks
        per_parameter = {
            "ddp": 16,
            "fsdp": 16 / shard_size,
            "zero 1": 2 * stored + optimiser,
            "zero 2": stored + stored / ranks + optimiser,
            "zero 3": 2 * stored / ranks + optimiser,
        }
        return {name: size * self.parameters for name, size in per_parameter.items()}

    def describe(self) -> list[str]:
        recipe, extractor, ranks = self.recipe, self.model.spec.extractor, self.world_size
        source = source_of(self.reader)
        lines = [
            f"{recipe.architecture}: {self.parameters:,} parameters in {self.precision}; ranks: {ranks}",
            f"data: {len(self.shards)} records in {len(self.shards.shards)} shards, as {source}: {extractor}",
            *self.shards.describe_mixture(),
        ]
        for name, steps in self.state.stage_steps.items():
            plan = recipe.plan(name, self.world_size)
            split = f"micro-batches a step: {plan.micro_batches}"
            if plan.groups < ranks:
                split = f"each group is split over up to {len(plan.team_of(0))} ranks"
            elif recipe.stages[name].groups_per_micro_batch is None and plan.micro_batches > 1:
                split += ", or on a GPU as few as its memory allows"
            lines.append(
                f"stage {name}: {steps} steps of {plan.groups} groups of {plan.group_size} records, "
                f"with {', '.join(recipe.stages[name].weights)}; {split}"
            )
        memory = ", ".join(f"{name} {_size(size)}" for name, size in self.memory_bytes().items())
        return [
            *lines,
            f"estimated memory a device, before activations: {memory}",
            f"checkpoints: up to {_size(self.checkpoint_bytes)} each, in {self.checkpoints}",
        ]

    def _check_cache(self) -> None:
        if not self.shards.is_piped:
            return
        sizes = [entry.bytes for _, entry in self.shards.shards]
        at_once = (WINDOW_SHARDS + 1) * -(-RecordOrder(self.shards.counts, 0).lanes // self.world_size)
        if (needed := min(at_once, len(sizes)) * sum(sizes) / len(sizes)) > cache.limit_bytes():
            log.warning(
                f"each rank reads about {_size(needed)} of piped tars at a time, and the cache holds "
                f"{_size(cache.limit_bytes())}, so they will be fetched again and again; raise VIDLANG_CACHE_GB"
            )

    def _check_disk(self) -> None:
        if storage.is_remote(self.checkpoints):
            return
        path, config = Path(self.checkpoints), self.recipe.checkpoint
        free = shutil.disk_usage(nearest_existing(path)).free
        if free < self.checkpoint_bytes:
            raise UserError(
                f"{path} has {_size(free)} free and a checkpoint takes {_size(self.checkpoint_bytes)}; "
                "make room, or keep checkpoints elsewhere with --checkpoint.folder"
            )
        kept = (
            config.keep_last
            + config.keep_best
            + (self.state.total_steps // config.keep_every if config.keep_every else 0)
        )
        held = sum(1 for _ in path.glob("step-*"))
        if free < (needed := (kept + 1 - held) * self.checkpoint_bytes):
            log.warning(f"{path} has {_size(free)} free and the checkpoints to keep may take {_size(needed)}")


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
