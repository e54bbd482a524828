"""A pre-norm transformer that sums each sequence up in its first token, and the parts in which T5's differs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.joining import Joint
from pipeline.layers.kernels.dropout import dropout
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


class RMSNorm(nn.RMSNorm):
    """Computes in fp32 whatever the type of its weight, as LayerNorm does."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


class T5Attention(Attention):
    """It has an RMS norm and no biases, and does not scale its scores."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.norm = RMSNorm(config.width, config.norm_eps)  # type: ignore[assignment]
        _remove_biases(self)

    def project(self, states: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        # Every kernel divides the scores by this root.
        return self.query(states) * math.sqrt(self.head_width), self.key_value(memory)


def _remove_biases(part: nn.Module) -> None:
    for child in part.children():
        if isinstance(child, nn.Linear):
            child.register_parameter("bias", None)


class PreNormLayer(Layer):
    """The parts of BERT's layer, with each norm at the start of its branch instead of after the sum."""

    def __init__(self, config: TransformerConfig, inner_dropout: float = 0.0, t5: bool = False) -> None:
        super().__init__()
        self.inner_dropout = inner_dropout
        self.attention = T5Attention(config) if t5 else Attention(config)
        self.feedforward = FeedForward(config)
        if t5:  # Its norm stays a LayerNorm, as in VATT's T5.
            _remove_biases(self.feedforward)

    def forward(
        self, states: Tensor, mask: AttentionMask, keep: Subset | None = None, bias: Tensor | None = None
    ) -> Tensor:
        attention, feedforward = self.attention, self.feedforward
        queries = keys = attention.norm(states)
        if keep is not None:
            states, queries, mask = states.index_select(0, keep.rows), keys.index_select(0, keep.rows), keep.mask
        states = states + attention.branch(*attention.project(queries, keys), mask, bias=bias)
        hidden = dropout(F.gelu(feedforward.expand(feedforward.norm(states))), self.inner_dropout, self.training)
        return states + feedforward.dropout(feedforward.contract(hidden))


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
    """All layers share the one `relative_bias`, as in T5.

    `inner_dropout` adds dropout after each GELU and after the final norm. With `t5`, the attention and the final norm
    are T5's, no Linear has a bias, and the inputs have dropout.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layers: int,
        relative_bias: RelativeBias | None = None,
        inner_dropout: bool = False,
        t5: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        self.input_dropout = config.dropout if t5 else 0.0
        self.inner_dropout = config.dropout if inner_dropout else 0.0
        self.relative_bias = relative_bias
        self.layers = nn.ModuleList(PreNormLayer(config, self.inner_dropout, t5) for _ in range(layers))
        self.norm = (RMSNorm if t5 else LayerNorm)(config.width, config.norm_eps)

    def forward(self, parts: Tensor, joint: Joint) -> Tensor:
        """`(sequences, width)`: the final state of each first token, the only one that the last layer computes."""
        states = dropout(parts.index_select(0, joint.rows), self.input_dropout, self.training)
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
        return dropout(self.norm(states), self.inner_dropout, self.training)

    def flops(self, joint: Joint) -> int:
        """Forward FLOPs of the matrix products on real tokens."""
        return sum(
            attention_flops(self.config, mask, mask.queries.tokens, mask.keys.tokens)
            + feedforward_flops(self.config, mask.queries.tokens)
            for mask in [joint.mask] * (len(self.layers) - 1) + [joint.firsts.mask]
        )
