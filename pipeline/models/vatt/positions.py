"""Learned positions on a grid, and how their tables are resized for a clip of another size."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.workers.loading import to_device
from pipeline.layers.transformer import LayerNorm, TransformerConfig
from pipeline.models.vatt.config import Resizing
from pipeline.models.vatt.tokens import Grid


class GridPositions(nn.Module):
    """The normalised sum of a learned vector for each axis. A table is interpolated for a grid of another size."""

    def __init__(self, config: TransformerConfig, sizes: Grid, resizing: Resizing = "linear") -> None:
        super().__init__()
        self.sizes, self.resizing = list(sizes), resizing
        self.tables = nn.Parameter(torch.randn(sum(sizes), config.width) * 0.02)
        self.norm = LayerNorm(config.width, config.norm_eps)

    def forward(self, places: Tensor, grid: Grid) -> Tensor:
        tables, resize = self.tables.float().split(self.sizes), _linear if self.resizing == "linear" else _spline
        summed, *others = (
            table if size == len(table) else resize(table, size) for table, size in zip(tables, grid, strict=True)
        )
        for table in others:
            summed = (summed[:, None] + table).flatten(0, 1)
        return self.norm(summed).index_select(0, places)


def _linear(table: Tensor, size: int) -> Tensor:
    """`F.interpolate` gives the same values, but on CUDA its gradient is not deterministic."""
    last = len(table) - 1
    places = ((torch.arange(size, device=table.device) + 0.5) * len(table) / size - 0.5).clamp(0, last)
    below = places.long()
    lower, upper = (table.index_select(0, rows) for rows in (below, (below + 1).clamp(max=last)))
    return lower.lerp(upper, (places - below)[:, None])


def _spline(table: Tensor, size: int) -> Tensor:
    with torch.autocast(table.device.type, enabled=False):
        return _spline_matrix(len(table), size, table.device) @ table


@lru_cache(16)
@torch.inference_mode(False)  # Training may use what an evaluation cached.
def _spline_matrix(rows: int, size: int, device: torch.device) -> Tensor:
    """`(size, rows)`: reads the natural cubic spline through rows at i / `rows` at each j / `size`.

    The authors solve for radial basis functions, which give the same curve from an ill-conditioned system.
    """
    if rows == 1:
        return torch.ones(size, 1, device=device)
    values, curvatures, inner = np.eye(rows), np.zeros((rows, rows)), rows - 2
    bands = 4 * np.eye(inner) + np.eye(inner, k=1) + np.eye(inner, k=-1)
    curvatures[1:-1] = np.linalg.solve(bands, 6 * np.diff(values, 2, axis=0))
    places = np.arange(size) * rows / size
    below = np.minimum(places.astype(int), rows - 2)
    past = (places - below)[:, None]
    # Beyond the last row the first share is negative, and the curve goes straight on.
    matrix = sum(
        share * values[row] + (share.clip(min=0) ** 3 - share) / 6 * curvatures[row]
        for share, row in ((1 - past, below), (past, below + 1))
    )
    # A far row's share is so small that it would be subnormal in fp32, which is slow.
    return to_device(torch.from_numpy(np.where(abs(matrix) < 1e-12, 0, matrix)).float(), device)
