"""A whole recipe, as typed sections."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from datamodules.batches.batching import BatchPlan
from datamodules.core.errors import UserError
from pipeline.config.added import AddedConfig
from pipeline.config.lora import LoRAConfig
from pipeline.config.parsing import parse_section
from pipeline.config.sections import CheckpointConfig, OptimizerConfig, Stage, TrainerConfig, VideoConfig, WandbConfig
from pipeline.config.task import TaskConfig


@dataclass(frozen=True)
class Recipe:
    architecture: str
    model: Any
    """The architecture's own config class, as is `data`."""
    data: Any
    video: VideoConfig
    optimizer: OptimizerConfig
    stages: dict[str, Stage]
    trainer: TrainerConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    added: AddedConfig
    task: TaskConfig | None = None
    """With one, the recipe fine-tunes."""
    lora: LoRAConfig = field(default_factory=LoRAConfig)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def objectives_beyond(self, own: Collection[str]) -> list[str]:
        """Those that any stage trains and that are not among the architecture's `own`."""
        return [] if self.task else [name for name in self.trained_objectives if name not in own]

    @property
    def trained_objectives(self) -> list[str]:
        return sorted({name for stage in self.stages.values() for name in stage.weights})

    @property
    def trains_backbone(self) -> bool:
        return self.video.train_backbone and not (self.task and self.task.frozen)

    def data_in(self, stage: str) -> Any:
        return parse_section(type(self.data), asdict(self.data) | self.stages[stage].data, f"stages.{stage}.data")

    def stage_steps(self) -> dict[str, int]:
        """The steps of each stage that runs. Each gets at least one if the run is long enough for that."""
        own = {name: stage.steps for name, stage in self.stages.items() if stage.steps}
        listed = sum(own.values())
        total = self.trainer.steps or listed
        ends = [0]
        for number, end in enumerate(accumulate(own.values()), 1):
            in_proportion = (2 * end * total + listed) // (2 * listed)
            ends.append(min(total, max(ends[-1] + 1, min(in_proportion, total - (len(own) - number)))))
        return {name: end - start for name, (start, end) in zip(own, pairwise(ends), strict=True) if end > start}

    def plan(self, stage: str, world_size: int = 1) -> BatchPlan:
        """Where the recipe leaves `groups_per_micro_batch` open, with the one group that any device starts from."""
        settings = self.stages[stage]
        groups = 1 if settings.groups_per_micro_batch is None else settings.groups_per_micro_batch
        try:
            return BatchPlan(settings.global_batch_size, settings.group_size, groups, world_size)
        except UserError as error:
            raise UserError(f"in stages.{stage}, {error}") from None
