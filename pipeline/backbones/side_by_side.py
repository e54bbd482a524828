"""Several backbones as one, such as a 2D network beside a 3D one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from datamodules.shards.format.manifest import Extractor
from pipeline.backbones.backbone import Backbone


def side_by_side(parts: Sequence[Backbone]) -> Backbone:
    """Takes the largest frames and the longest window that any part does, and concatenates their features."""
    whole = Extractor.side_by_side([part.extractor for part in parts])
    backbone = Backbone(
        _Parts(parts), "bytes", (), (),
        name=whole.name, weights=whole.weights, rate=whole.rate, size=whole.size, window=whole.window,
    )  # fmt: skip
    backbone.extractor = whole
    return backbone


class _Parts(nn.Module):
    def __init__(self, parts: Sequence[Backbone]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self._inputs = [(part.extractor.size, part.extractor.window) for part in parts]

    def forward(self, frames: Tensor) -> Tensor:
        pairs = zip(self.parts, self._inputs, strict=True)
        return torch.cat([part(_reduced(frames, size, window)).float() for part, (size, window) in pairs], 1)


def _reduced(frames: Tensor, size: int, window: int) -> Tensor:
    """The frames nearest in time to those of a shorter window, scaled down."""
    if window != frames.shape[1]:
        middles = 2 * torch.arange(window, device=frames.device) + 1
        frames = frames.index_select(1, middles * frames.shape[1] // (2 * window))
    if size == frames.shape[2]:
        return frames
    pixels = F.interpolate(frames.flatten(0, 1).permute(0, 3, 1, 2).float(), size, mode="bilinear", antialias=True)
    return pixels.round().to(torch.uint8).permute(0, 2, 3, 1).unflatten(0, frames.shape[:2])
