"""One modality's way from raw tokens to a single state."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.pre_norm import PreNormEncoder, RelativeBias
from pipeline.models.vatt.config import VATTConfig
from pipeline.models.vatt.positions import GridPositions
from pipeline.models.vatt.tokens import Grid, Tokens

Modality = Literal["video", "audio", "text"]


class TokenEmbedding(nn.Module):
    def __init__(self, config: VATTConfig, modality: Modality, input_width: int, positions: Grid | None) -> None:
        super().__init__()
        sizes = config.sizes_for(modality)
        self.projection = nn.Linear(input_width, sizes.width)
        # The authors' word vectors are their own projection, so one Linear serves as the adapter.
        one_linear = modality == "text" and config.text_form == "authors"
        self.adapter = nn.GELU() if one_linear else _adapter(sizes.width, config.agnostic)
        self.positions = GridPositions(sizes, positions, config.position_resizing) if positions else None
        self.dropout = Dropout(sizes.dropout)
        self.aggregation = nn.Parameter(torch.randn(sizes.width) * 0.02)

    def forward(self, inputs: Tensor, tokens: Tokens) -> Tensor:
        """The parts of `tokens.joint`, in fp32."""
        states = self.adapter(self.projection(inputs)).float()
        if self.positions is not None:
            states = states + self.positions(tokens.places, tokens.grid)
        return torch.cat([self.aggregation.float()[None], self.dropout(states)])

    def flops(self, count: int, learned_inputs: bool) -> int:
        """Of the forward and the backward pass. The latter stops short of inputs that are not learned."""
        width = self.projection.out_features
        adapter = 3 * width if isinstance(self.adapter, nn.Sequential) else 0
        return 2 * count * width * ((3 if learned_inputs else 2) * self.projection.in_features + adapter)


class T5Embedding(nn.Module):
    """The aggregation token is one more word vector, and is projected with the others."""

    def __init__(self, config: VATTConfig) -> None:
        super().__init__()
        self.projection = nn.Linear(config.word_width, config.text_width, bias=False)
        self.aggregation = nn.Parameter(torch.randn(config.word_width) * 0.02)

    def forward(self, inputs: Tensor, tokens: Tokens) -> Tensor:
        """The parts of `tokens.joint`, in fp32. The transformer drops from them, once they are in their sequences."""
        return F.gelu(self.projection(torch.cat([self.aggregation.to(inputs.dtype)[None], inputs]))).float()

    def flops(self, count: int, learned_inputs: bool) -> int:
        return 6 * (count + 1) * self.projection.in_features * self.projection.out_features


class ModalityEncoder(nn.Module):
    """In the agnostic variant it has no transformer of its own, and an adapter on each side of the shared one."""

    def __init__(self, config: VATTConfig, modality: Modality, input_width: int, positions: Grid) -> None:
        super().__init__()
        sizes, relative = config.sizes_for(modality), modality == "text" and not config.agnostic
        t5 = relative and config.text_form == "authors"
        self.width = sizes.width
        self.embedding = (
            T5Embedding(config)
            if t5
            else TokenEmbedding(config, modality, input_width, None if relative else positions)
        )
        bias = RelativeBias(sizes.kept_heads, config.relative_buckets, config.relative_distance) if relative else None
        layers = getattr(config, f"{modality}_layers")
        self.transformer = None if config.agnostic else PreNormEncoder(sizes, layers, bias, config.inner_dropout, t5)
        self.adapter = _adapter(sizes.width, config.agnostic)

    def encode(self, inputs: Tensor, tokens: Tokens, shared: PreNormEncoder | None) -> Tensor:
        """fp32 `(sequences, width)`: the aggregation tokens' outputs, from `(tokens, input width)` inputs."""
        transformer = self.transformer or shared
        assert transformer is not None
        return self.adapter(transformer(self.embedding(inputs, tokens), tokens.joint)).float()

    def flops(self, tokens: Tokens, shared: PreNormEncoder | None, learned_inputs: bool = False) -> int:
        """Of the forward and the backward pass."""
        transformer = self.transformer or shared
        assert transformer is not None
        adapter = 0 if shared is None else 2 * tokens.joint.mask.keys.sequences * self.width**2
        return 3 * (transformer.flops(tokens.joint) + adapter) + self.embedding.flops(
            len(tokens.values), learned_inputs
        )


def _adapter(width: int, wanted: bool) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.GELU()) if wanted else nn.Identity()
