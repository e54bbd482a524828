"""A pre-norm transformer that sums each sequence up in its first token, and T5's relative position bias."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.joining import Joint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.runtime.execution import count_flops
from pipeline.layers.runtime.stacks import StackInputs, run_stack
from pipeline.layers.transformer import (
    Attention,
    FeedForward,
    Layer,
    LayerNorm,
    Subset,
    TransformerConfig,
    attention_flops,
    feedforward_flops,
)


class PreNormLayer(Layer):
    """The parts of BERT's layer, with each norm at the start of its branch instead of after the sum."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feedforward = FeedForward(config)

    def forward(
        self, states: Tensor, mask: AttentionMask, keep: Subset | None = None, bias: Tensor | None = None
    ) -> Tensor:
        attention, feedforward = self.attention, self.feedforward
        queries = keys = attention.norm(states)
        if keep is not None:
            states, queries, mask = states.index_select(0, keep.rows), keys.index_select(0, keep.rows), keep.mask
        states = states + attention.branch(*attention.project(queries, keys), mask, bias=bias)
        return states + feedforward.branch(feedforward.norm(states))


class RelativeBias(nn.Module):
    """A learned score for each head and bucket of distances. Half of the buckets serve each direction."""

    def __init__(self, heads: int, buckets: int, max_distance: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(buckets, heads) * 0.02)
        self.max_distance = max_distance

    def forward(self, length: int) -> Tensor:
        """`(1, heads, length, length)`."""
        places = torch.arange(length, device=self.table.device)
        offsets = places[None, :] - places[:, None]
        distances, side = offsets.abs(), len(self.table) // 2
        # Short distances have a bucket each, and longer ones share buckets that widen geometrically.
        exact = side // 2
        growth = (distances.clamp(min=exact) / exact).log() / math.log(self.max_distance / exact)
        far = (exact + growth * (side - exact)).long().clamp(max=side - 1)
        buckets = torch.where(distances < exact, distances, far) + side * (offsets > 0)
        return F.embedding(buckets, self.table).permute(2, 0, 1)[None].contiguous()


class PreNormEncoder(nn.Module):
    """All layers share the one `relative_bias`, as in T5."""

    def __init__(self, config: TransformerConfig, layers: int, relative_bias: RelativeBias | None = None) -> None:
        super().__init__()
        self.config = config
        self.relative_bias = relative_bias
        self.layers = nn.ModuleList(PreNormLayer(config) for _ in range(layers))
        self.norm = LayerNorm(config.width, config.norm_eps)

    def forward(self, parts: Tensor, joint: Joint) -> Tensor:
        """`(sequences, width)`: the final state of each first token, the only one that the last layer computes."""
        states = parts.index_select(0, joint.rows)
        if self.relative_bias is None:
            (states,) = run_stack(self.layers, StackInputs(states, joint.mask, keep=joint.firsts))
        else:
            bias = self.relative_bias(joint.mask.keys.longest)
            for number, layer in enumerate(self.layers, 1):
                assert isinstance(layer, Layer)
                if number < len(self.layers):
                    states = layer.run(states, joint.mask, None, bias)
                else:
                    states = layer.run(states, joint.mask, joint.firsts, bias[:, :, :1])
        count_flops(lambda: self.flops(joint), states)
        return self.norm(states)

    def flops(self, joint: Joint) -> int:
        """Forward FLOPs of the matrix products on real tokens."""
        return sum(
            attention_flops(self.config, mask, mask.queries.tokens, mask.keys.tokens)
            + feedforward_flops(self.config, mask.queries.tokens)
            for mask in [joint.mask] * (len(self.layers) - 1) + [joint.firsts.mask]
        )
