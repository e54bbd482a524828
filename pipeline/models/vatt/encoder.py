"""One modality's way from raw tokens to a single state."""

from typing import Literal

import torch
from torch import Tensor, nn

from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.pre_norm import PreNormEncoder, RelativeBias
from pipeline.layers.transformer import LayerNorm, TransformerConfig
from pipeline.models.vatt.config import VATTConfig
from pipeline.models.vatt.tokens import Grid, Tokens


class GridPositions(nn.Module):
    """The normalised sum of a learned vector for each axis. A table is interpolated for a grid of another size."""

    def __init__(self, config: TransformerConfig, sizes: Grid) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.tables = nn.Parameter(torch.randn(sum(sizes), config.width) * 0.02)
        self.norm = LayerNorm(config.width, config.norm_eps)

    def forward(self, places: Tensor, grid: Grid) -> Tensor:
        tables = self.tables.float().split(self.sizes)
        summed, *others = (_stretched(table, size) for table, size in zip(tables, grid, strict=True))
        for table in others:
            summed = (summed[:, None] + table).flatten(0, 1)
        return self.norm(summed).index_select(0, places)


def _stretched(table: Tensor, size: int) -> Tensor:
    """Linear interpolation. `F.interpolate` gives the same values, but on CUDA its gradient is not deterministic."""
    if size == len(table):
        return table
    last = len(table) - 1
    places = ((torch.arange(size, device=table.device) + 0.5) * len(table) / size - 0.5).clamp(0, last)
    below = places.long()
    lower, upper = (table.index_select(0, rows) for rows in (below, (below + 1).clamp(max=last)))
    return lower.lerp(upper, (places - below)[:, None])


class TokenEmbedding(nn.Module):
    def __init__(self, config: TransformerConfig, input_width: int, positions: Grid | None, adapted: bool) -> None:
        super().__init__()
        self.projection = nn.Linear(input_width, config.width)
        self.adapter = _adapter(config.width, adapted)
        self.positions = GridPositions(config, positions) if positions else None
        self.dropout = Dropout(config.dropout)
        self.aggregation = nn.Parameter(torch.randn(config.width) * 0.02)

    def forward(self, inputs: Tensor, tokens: Tokens) -> Tensor:
        """The parts of `tokens.joint`, in fp32."""
        states = self.adapter(self.projection(inputs)).float()
        if self.positions is not None:
            states = states + self.positions(tokens.places, tokens.grid)
        return torch.cat([self.aggregation.float()[None], self.dropout(states)])


class ModalityEncoder(nn.Module):
    """In the agnostic variant it has no transformer of its own, and an adapter on each side of the shared one."""

    def __init__(
        self, config: VATTConfig, modality: Literal["video", "audio", "text"], input_width: int, positions: Grid
    ) -> None:
        super().__init__()
        sizes, relative = config.sizes_for(modality), modality == "text" and not config.agnostic
        self.width = sizes.width
        self.embedding = TokenEmbedding(sizes, input_width, None if relative else positions, config.agnostic)
        bias = RelativeBias(sizes.heads, config.relative_buckets, config.relative_distance) if relative else None
        layers = getattr(config, f"{modality}_layers")
        self.transformer = None if config.agnostic else PreNormEncoder(sizes, layers, bias)
        self.adapter = _adapter(sizes.width, config.agnostic)

    def encode(self, inputs: Tensor, tokens: Tokens, shared: PreNormEncoder | None) -> Tensor:
        """fp32 `(sequences, width)`: the aggregation tokens' outputs, from `(tokens, input width)` inputs."""
        transformer = self.transformer or shared
        assert transformer is not None
        return self.adapter(transformer(self.embedding(inputs, tokens), tokens.joint)).float()

    def flops(self, tokens: Tokens, shared: PreNormEncoder | None, learned_inputs: bool = False) -> int:
        """Of the forward and the backward pass. The latter stops short of inputs that are not learned."""
        transformer, count = self.transformer or shared, len(tokens.values)
        assert transformer is not None
        projection = 2 * count * self.embedding.projection.in_features * self.width
        adapters = 0 if shared is None else 2 * (count + tokens.joint.mask.keys.sequences) * self.width**2
        return 3 * (transformer.flops(tokens.joint) + adapters) + (3 if learned_inputs else 2) * projection


def _adapter(width: int, wanted: bool) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.GELU()) if wanted else nn.Identity()
