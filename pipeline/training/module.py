"""The LightningModule that every architecture extends. It turns per-group losses into the recipe's update."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from datamodules.batching import BatchPlan
from datamodules.errors import UserError
from datamodules.loading import to_device
from datamodules.training_data import BatchBuilder, ForwardPass
from pipeline.config.sections import OptimizerConfig, Stage, VideoConfig
from pipeline.devices import Precision, autocast
from pipeline.models.base import Losses, Network
from pipeline.models.conversion import Conversion
from pipeline.training.negatives import gather_pool, with_live_rows
from pipeline.training.optimizer import Adam, learning_rate_at, parameter_groups
from pipeline.training.state import LoopState
from pipeline.training.strategies import Parallelism


@dataclass(frozen=True)
class StageSettings:
    stage: Stage
    steps: range
    optimizer: OptimizerConfig
    plan: BatchPlan
    precision: Precision
    seed: int


class PretrainingModule(LightningModule):
    """One stage of a run. A Lightning batch is one forward pass, and `plan.passes` of them make a step."""

    network_class: ClassVar[type[Network]]
    config_class: ClassVar[type]
    data_class: ClassVar[type]
    builder_class: ClassVar[Callable[..., BatchBuilder[Any, Any]]]
    objectives: ClassVar[tuple[str, ...]]
    contrastive: ClassVar[tuple[str, ...]] = ()
    """The objectives that can take their negatives from the whole step."""

    @staticmethod
    def convert_checkpoint(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Conversion:
        """Describe the authors' checkpoint, for `vidlang import`."""
        raise UserError("this architecture's authors published no checkpoint that vidlang can import")

    @staticmethod
    def check_lengths(model: Any, data: Any, video: VideoConfig) -> None:
        """Raise UserError if the recipe allows inputs longer than the network's position tables."""

    def __init__(self, network: Network, settings: StageSettings, state: LoopState) -> None:
        super().__init__()
        self.network, self.settings, self.state = network, settings, state
        self.weights = settings.stage.weights
        self.pooled = [name for name in settings.stage.global_negatives if name in self.weights]
        # Grouped before any strategy flattens or empties the parameters, which hides their shapes.
        self._groups = self._group_names()
        self._pools: dict[str, list[Tensor]] = {}
        self.learning_rate = 0.0
        self.step_losses = torch.zeros(len(self.weights))
        """This rank's part of each objective's loss in the current step. The parts of all ranks add up to it."""

    @property
    def parallelism(self) -> Parallelism:
        assert isinstance(self.trainer.strategy, Parallelism)
        return self.trainer.strategy

    def configure_model(self) -> None:
        self.parallelism.shard(self.network)

    def configure_optimizers(self) -> Adam:
        parameters = dict(self.network.named_parameters())
        groups = [{**group, "params": [parameters[name] for name in group["params"]]} for group in self._groups]
        self.adam = Adam(groups, self.settings.optimizer)
        return self.adam

    def on_train_batch_start(self, batch: ForwardPass[Any], batch_idx: int) -> None:
        if batch.index:
            return
        settings = self.settings
        step = self.state.step - settings.steps.start
        self.learning_rate = learning_rate_at(settings.stage, step, len(settings.steps))
        self.adam.begin_step(step, self.learning_rate)
        self.step_losses = torch.zeros(len(self.weights), device=self.parallelism.cluster.device)
        if self.pooled and settings.plan.passes > 1:
            with torch.no_grad():
                device = self.parallelism.cluster.device
                self._fill_pools([self._run(to_device(one, device), i) for i, one in enumerate(batch.step_batches)])

    def training_step(self, batch: ForwardPass[Any], batch_idx: int) -> Tensor:
        plan = self.settings.plan
        output = self._run(batch.batch, batch.index)
        if self.pooled and plan.passes == 1:
            self._fill_pools([output])
        losses = torch.stack([self._loss(name, output, batch) for name in self.weights])
        self.step_losses += losses.detach() / (plan.world_size * plan.passes)
        total = torch.stack([weight * loss for weight, loss in zip(self.weights.values(), losses, strict=True)]).sum()
        # The factor is 1, or NaN if the loss is not finite. That reaches every rank's gradient norm, so all skip.
        return total * (total.detach() * 0 + 1)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.parallelism.clip(self.adam)

    def _group_names(self) -> list[dict[str, Any]]:
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        groups = parameter_groups(self.network, self.settings.optimizer, self.settings.stage)
        return [{**group, "params": [names[parameter] for parameter in group["params"]]} for group in groups]

    def _run(self, batch: Any, index: int) -> Losses:
        cluster = self.parallelism.cluster
        keys = [self.settings.seed, self.state.step, cluster.rank, index]
        seed = int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])
        generator = torch.cuda.default_generators[cluster.device.index] if cluster.device.type == "cuda" else None
        (generator or torch.default_generator).manual_seed(seed)
        # Entered here because DeepSpeed's engine turns off an autocast that surrounds it.
        with autocast(cluster.device, self.settings.precision):
            return self.network(batch, tuple(self.weights))

    def _fill_pools(self, outputs: list[Losses]) -> None:
        plan, rank = self.settings.plan, self.parallelism.cluster.rank
        for name in self.pooled:
            sides = zip(*(output.embeddings[name] for output in outputs), strict=True)
            self._pools[name] = [gather_pool(list(passes), plan, rank) for passes in sides]

    def _loss(self, name: str, output: Losses, batch: ForwardPass[Any]) -> Tensor:
        """A value whose mean over ranks and passes is the step's loss for this objective."""
        plan, rank = self.settings.plan, self.parallelism.cluster.rank
        if name in self.pooled:
            sides = zip(self._pools[name], output.embeddings[name], strict=True)
            whole = [with_live_rows(pool, live, plan, rank, batch.index)[None] for pool, live in sides]
            return self.network.contrast(name, *whole)[0]
        if name in output.embeddings:
            by_group = self.network.contrast(
                name, *(e.unflatten(0, (-1, plan.group_size)) for e in output.embeddings[name])
            )
        else:
            by_group = output.by_group[name]
        return by_group.sum() * (0.0 if batch.filler else plan.world_size * plan.passes / plan.groups)
