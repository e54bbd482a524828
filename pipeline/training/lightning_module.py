"""The LightningModule that every architecture extends. It turns per-group losses into the recipe's update."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from datamodules.batches.batching import BatchPlan
from datamodules.datamodule import MicroBatch
from datamodules.workers.loading import to_device
from pipeline.config.sections import OptimizerConfig, Stage
from pipeline.core.devices import Precision, autocast, generator_of
from pipeline.distributed.negatives import gather_pool, with_live_rows
from pipeline.layers.runtime.execution import Execution
from pipeline.models.common.base import Losses, Network
from pipeline.runs.state import LoopState
from pipeline.training.optimizer import Adam, learning_rate_at, parameter_groups
from pipeline.training.parallelism.strategies import Parallelism

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class StageSettings:
    stage: Stage
    steps: range
    optimizer: OptimizerConfig
    plan: BatchPlan
    precision: Precision
    seed: int
    execution: Execution = field(default_factory=Execution)


class VideoTextModule(LightningModule):
    """One stage of a run. A Lightning batch is one forward pass, and `plan.micro_batches` of them make a step."""

    def __init__(self, network: Network, settings: StageSettings, state: LoopState) -> None:
        super().__init__()
        self.network, self.settings, self.state = network, settings, state
        self._choose_objectives(settings.stage.weights)
        # Grouped before any strategy flattens or empties the parameters, which hides their shapes.
        self._groups = self._group_names()
        self._pools: dict[str, list[Tensor]] = {}
        self._remembered: list[dict[str, Tensor]] = []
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
        self.adam = Adam(groups, self.settings.optimizer, self.parallelism.gradients)
        return self.adam

    def choose_task(self) -> None:
        """Called before each step, ahead of Lightning's hooks."""
        self.network.step = self.state.step
        self._choose_objectives(self.settings.stage.weights_at(self.settings.seed, self.state.step))

    def on_train_batch_start(self, batch: MicroBatch[Any], batch_idx: int) -> None:
        if batch.index:
            return
        settings = self.settings
        step = self.state.step - settings.steps.start
        self.learning_rate = learning_rate_at(settings.stage, step, len(settings.steps))
        self.adam.begin_step(step, self.learning_rate)
        self.step_losses = torch.zeros(len(self.weights), device=self.parallelism.cluster.device)
        if self.pooled and settings.plan.micro_batches > 1:
            with torch.no_grad():
                device = self.parallelism.cluster.device
                self._fill_pools([self._run(to_device(one, device), i) for i, one in enumerate(batch.step_batches)])

    def training_step(self, batch: MicroBatch[Any], batch_idx: int) -> Tensor:
        plan = self.settings.plan
        # Counted from here, so that the round that only fills the pools is not taken for useful work.
        self.settings.execution.flops = 0 if self.network.task else None
        output = self._run(batch.batch, batch.index)
        self._remembered.append(output.remembered or {})
        if self.pooled and plan.micro_batches == 1:
            self._fill_pools([output])
        losses = torch.stack([self._loss(name, output, batch) for name in self.weights])
        self.step_losses += losses.detach() / (plan.world_size * plan.micro_batches)
        total = torch.stack([weight * loss for weight, loss in zip(self.weights.values(), losses, strict=True)]).sum()
        # The factor is 1, or NaN if the loss is not finite. That reaches every rank's gradient norm, so all skip.
        return total * (total.detach() * 0 + 1)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=not self.parallelism.keeps_gradients)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.parallelism.clip(self.adam)

    @torch.no_grad()
    def end_step(self) -> None:
        """Let the network update its memory. Every rank must call it."""
        passes, self._remembered = self._remembered, []
        parallelism = self.parallelism
        if self.network.updates_memory:
            plan, rank = self.settings.plan, parallelism.cluster.rank
            remembered = {name: gather_pool([one[name] for one in passes], plan, rank) for name in passes[0]}
            taken = parallelism.gradient_norm().isfinite().to(parallelism.cluster.device)
            self.network.after_step_if(taken, remembered, partial(parallelism.exact_weights, self.network))

    def _choose_objectives(self, weights: dict[str, float]) -> None:
        self.weights = weights
        self.pooled = [name for name in self.settings.stage.global_negatives if name in weights]

    def _group_names(self) -> list[dict[str, Any]]:
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        groups = parameter_groups(self.network, self.settings.optimizer, self.settings.stage)
        return [{**group, "params": [names[parameter] for parameter in group["params"]]} for group in groups]

    def _run(self, batch: Any, index: int) -> Losses:
        cluster = self.parallelism.cluster
        keys = [self.settings.seed, self.state.step, cluster.rank, index]
        seed = int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])
        generator_of(cluster.device).manual_seed(seed)
        # Entered here because DeepSpeed's engine turns off an autocast that surrounds it.
        with self.settings.execution.active(), autocast(cluster.device, self.settings.precision):
            return self.network(batch, tuple(self.weights))

    def _fill_pools(self, outputs: list[Losses]) -> None:
        plan, rank = self.settings.plan, self.parallelism.cluster.rank
        for name in self.pooled:
            sides = zip(*(output.embeddings[name] for output in outputs), strict=True)
            self._pools[name] = [gather_pool(list(passes), plan, rank) for passes in sides]

    def _loss(self, name: str, output: Losses, batch: MicroBatch[Any]) -> Tensor:
        """A value whose mean over ranks and passes is the step's loss for this objective."""
        plan, rank = self.settings.plan, self.parallelism.cluster.rank
        owner = self.network.task or self.network
        if name in self.pooled:
            sides = zip(self._pools[name], output.embeddings[name], strict=True)
            whole = [with_live_rows(pool, live, plan, rank, batch.index)[None] for pool, live in sides]
            return owner.contrast(name, *whole)[0]
        if name in output.embeddings:
            by_group = owner.contrast(name, *(e.unflatten(0, (-1, plan.group_size)) for e in output.embeddings[name]))
        else:
            by_group = output.by_group[name]
        share = 0.0 if batch.filler else 1 / len(plan.team_of(rank))
        return by_group.sum() * (share * plan.world_size * plan.micro_batches / plan.groups)
