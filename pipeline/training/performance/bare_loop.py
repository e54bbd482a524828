"""A stage's arithmetic on one device, with no loader, no Lightning and no logging."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.config.sections import OptimizerConfig, Stage
from pipeline.core.devices import Precision, autocast
from pipeline.core.weights import named_tensors
from pipeline.models.common.base import Losses, Network
from pipeline.training.optimizer import Adam, parameter_groups
from pipeline.training.performance.fast_path import FastPath


def mean_losses(network: Network, output: Losses, group_size: int | None = None) -> dict[str, Tensor]:
    """Each objective's mean over the groups of a pass. Without `group_size`, the pass is one pool of negatives."""
    losses = dict(output.by_group)
    for name, sides in output.embeddings.items():
        losses[name] = network.pool_losses(name, *(side.unflatten(0, (-1, group_size or len(side))) for side in sides))
    return {name: loss.mean() for name, loss in losses.items()}


class BareLoop:
    """Negatives come from a group alone, and fp16 gradients are not scaled. Neither changes what a step costs."""

    def __init__(
        self,
        network: Network,
        stage: Stage,
        optimizer: OptimizerConfig,
        precision: Precision,
        path: FastPath | None = None,
    ) -> None:
        self.network, self.stage, self.precision, self.device = network, stage, precision, network.device
        self._adam = Adam(parameter_groups(network, optimizer, stage), optimizer)
        self._remembered: dict[str, Tensor] = {}
        self._steps, self.execution = 0, (path or FastPath()).apply(network, self.device)

    def forward(self, batch: Any, weights: Mapping[str, float], group_size: int | None = None) -> Tensor:
        with self.execution.active(), autocast(self.device, self.precision):
            output = self.network(batch, tuple(weights))
        self._remembered = output.remembered or {}
        losses = mean_losses(self.network, output, group_size or self.stage.group_size)
        return torch.stack([weight * losses[name] for name, weight in weights.items()]).sum()

    def accumulate(self, batch: Any, weights: Mapping[str, float]) -> None:
        self.forward(batch, weights).backward()

    @torch.no_grad()
    def update(self) -> None:
        adam, network = self._adam, self.network
        adam.begin_step(self._steps, self.stage.learning_rate * min(1, (self._steps + 1) / 1000))
        adam.clip(adam.gradient_norm())
        adam.step()
        adam.zero_grad(set_to_none=self.execution.graphs is None)
        if network.updates_memory:
            network.after_step(self._remembered, self._weights)
        self._steps += 1

    def step(self, batch: Any, weights: Mapping[str, float]) -> None:
        self.accumulate(batch, weights)
        self.update()

    def _weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        tensors = named_tensors(self.network)
        return ((name, tensors[name]) for name in names)


def seconds_of(device: torch.device, function: Callable[..., object], *arguments: Any) -> float:
    """Until the device has finished."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    function(*arguments)
    synchronize()
    return time.perf_counter() - start
