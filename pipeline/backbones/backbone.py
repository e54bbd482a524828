"""The wrapper that gives every network the same input and output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from datamodules.core.errors import UserError
from datamodules.core.framing import Framing
from datamodules.shards.format.manifest import Extractor
from pipeline.backbones.deterministic import DeterministicGradients

Layout = Literal["image", "video", "stacked", "bytes"]
"""How a network takes a row's frames: one by one and averaged, along a time axis, stacked as channels, or
untouched."""


class Backbone(nn.Module):
    """uint8 `(rows, window, size, size, 3)` to `(rows, width)`. Pixels become floats here, on the device."""

    def __init__(
        self,
        network: nn.Module,
        layout: Layout,
        mean: Sequence[float],
        std: Sequence[float],
        *,
        name: str,
        weights: str,
        rate: float,
        size: int,
        window: int,
        framing: Framing | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.layout = layout
        # Python numbers, as DeepSpeed would round buffers to half precision.
        self._mean, self._std = tuple(255 * value for value in mean), tuple(255 * value for value in std)
        self._constants: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self.eval()
        try:
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                features = self(torch.zeros(1, window, size, size, 3, dtype=torch.uint8))
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"{name} cannot take {window} frames of {size} pixels ({error}); use its defaults"
            ) from error
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 1:
            found = f"the shape {tuple(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
            raise UserError(f"{name} gives {found} for one row of frames; it must give a tensor (rows, width)")
        self.flops_per_row = counter.get_total_flops()
        self.extractor = Extractor(name, weights, features.shape[1], rate, size, window, framing=framing)

    def train(self, mode: bool = True) -> Self:
        """Always evaluation mode: batch statistics would make a sample's features depend on the cluster."""
        return super().train(False)

    def forward(self, frames: Tensor) -> Tensor:
        if frames.is_cuda and torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled():
            with DeterministicGradients(self.extractor.name):
                return self._features(frames)
        return self._features(frames)

    def _features(self, frames: Tensor) -> Tensor:
        if self.layout == "bytes":
            return self.network(frames)
        if frames.device not in self._constants:
            with torch.inference_mode(False):
                mean, std = torch.tensor([self._mean, self._std], device=frames.device)
            self._constants[frames.device] = mean, std
        mean, std = self._constants[frames.device]
        pixels = (frames - mean) / std
        if self.layout == "video":
            return self.network(pixels.permute(0, 4, 1, 2, 3))
        if self.layout == "stacked":
            return self.network(pixels.permute(0, 2, 3, 1, 4).flatten(3).permute(0, 3, 1, 2))
        return self.network(pixels.flatten(0, 1).permute(0, 3, 1, 2)).unflatten(0, frames.shape[:2]).mean(1)
