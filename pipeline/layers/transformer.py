"""BERT's post-norm transformer over flat states."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from datamodules.errors import UserError
from pipeline.layers.attention import Kernel, KeyValueCache, Pattern, attend
from pipeline.layers.buckets import bucketed, with_rows
from pipeline.layers.dropout import Dropout, dropout

BERT_STD = 0.02


@dataclass(frozen=True)
class TransformerConfig:
    width: int = 768
    heads: int = 12
    feedforward_width: int = 3072
    norm_eps: float = 1e-12
    dropout: float = 0.1
    """Zero turns off all dropout, attention's included."""
    attention_dropout: float = 0.0
    attention_kernel: Kernel = "sdpa"

    def __post_init__(self) -> None:
        if min(self.width, self.heads, self.feedforward_width) < 1 or self.width % self.heads:
            raise UserError(f"model.width {self.width} must be a positive multiple of model.heads {self.heads}")
        if not (0 <= self.dropout < 1 and 0 <= self.attention_dropout < 1):
            raise UserError("model.dropout and model.attention_dropout must be at least 0 and below 1")


class LayerNorm(nn.LayerNorm):
    """Computes in fp32 whatever the type of its weights, so the residual stream is fp32 under every strategy."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)


@dataclass(frozen=True)
class Subset:
    """The rows whose final states are wanted, with the pattern from them to all tokens."""

    rows: Tensor
    pattern: Pattern


class Attention(nn.Module):
    """An attention sub-layer with its residual and norm."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.query = nn.Linear(config.width, config.width)
        self.key_value = nn.Linear(config.width, 2 * config.width)
        self.output = nn.Linear(config.width, config.width)
        self.norm = LayerNorm(config.width, config.norm_eps)

    def forward(
        self,
        states: Tensor,
        memory: Tensor,
        pattern: Pattern,
        query_rows: Tensor | None = None,
        key_rows: Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """`states` attend to `memory`. Given rows, the sequences are those rows, and each row is projected once."""
        query, key_value = self.query(states), self.key_value(memory)
        if query_rows is not None:
            query, states = query.index_select(0, query_rows), states.index_select(0, query_rows)
        if key_rows is not None:
            key_value = key_value.index_select(0, key_rows)
        return self.norm(states + self.branch(query, key_value, pattern, cache))

    def branch(
        self,
        query: Tensor,
        key_value: Tensor,
        pattern: Pattern,
        cache: KeyValueCache | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """What is added to the residual stream, from projected queries, keys and values."""
        config = self.config
        key, value = key_value.unflatten(1, (2, config.heads, -1)).unbind(1)
        mixed = attend(
            query.unflatten(1, (config.heads, -1)),
            key,
            value,
            pattern,
            dropout=config.attention_dropout if self.training and config.dropout else 0.0,
            bias=bias,
            cache=cache,
            kernel=config.attention_kernel,
        )
        return dropout(self.output(mixed.flatten(1)), config.dropout, self.training)


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.expand = nn.Linear(config.width, config.feedforward_width)
        self.contract = nn.Linear(config.feedforward_width, config.width)
        self.dropout = Dropout(config.dropout)
        self.norm = LayerNorm(config.width, config.norm_eps)

    def forward(self, states: Tensor) -> Tensor:
        return self.norm(states + self.branch(states))

    def branch(self, states: Tensor) -> Tensor:
        return self.dropout(self.contract(F.gelu(self.expand(states))))


class Layer(nn.Module):
    """The unit that is compiled, recomputed in the backward pass, and sharded."""

    recompute = False

    def run(self, *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self, *inputs, use_reentrant=False)
        return self(*inputs)


class EncoderLayer(Layer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feedforward = FeedForward(config)

    def forward(self, states: Tensor, pattern: Pattern, rows: Tensor | None, keep: Subset | None) -> Tensor:
        if keep is None:
            return self.feedforward(self.attention(states, states, pattern, rows, rows))
        kept = states.index_select(0, keep.rows if rows is None else rows.index_select(0, keep.rows))
        return self.feedforward(self.attention(kept, states, keep.pattern, None, rows))

    def on_all_tokens(self, states: Tensor, pattern: Pattern) -> Tensor:
        return self.feedforward(self.attention(states, states, pattern))


class Encoder(nn.Module):
    in_buckets: Callable[[Any, Tensor, Pattern], Tensor] | None = None
    """`EncoderLayer.on_all_tokens` compiled for fixed shapes. In training, it runs the layers that it can."""

    def __init__(self, config: TransformerConfig, layers: int) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(layers))

    def forward(
        self, states: Tensor, pattern: Pattern, rows: Tensor | None = None, keep: Subset | None = None
    ) -> Tensor:
        """Encode flat `(tokens, width)` states.

        With `rows`, the sequences are made of those rows of `states`, and a row that many sequences share goes
        through the first layer's projections once. With `keep`, the last layer computes and returns only that subset.
        """
        fixed = self.in_buckets if self.training and pattern.kind == "full" else None
        bucket, tokens = bucketed(pattern.queries) if fixed else pattern, pattern.queries.tokens
        for number, layer in enumerate(self.layers, 1):
            assert isinstance(layer, Layer)
            subset = keep if number == len(self.layers) else None
            if fixed and rows is None and subset is None:
                states = fixed(layer, with_rows(states, bucket.queries.tokens), bucket)
            else:
                states = layer.run(with_rows(states, tokens) if rows is None else states, pattern, rows, subset)
            rows = None
        return states if keep or not fixed else with_rows(states, tokens)

    def flops(self, pattern: Pattern, shared_rows: int | None = None, keep: Subset | None = None) -> int:
        """Forward FLOPs of the matrix products on real tokens."""
        total = 0
        for number in range(1, len(self.layers) + 1):
            subset = keep if number == len(self.layers) else None
            seen = subset.pattern if subset else pattern
            projected = shared_rows if shared_rows and number == 1 else pattern.keys.tokens
            total += attention_flops(self.config, seen, seen.queries.tokens if subset else projected, projected)
            total += feedforward_flops(self.config, seen.queries.tokens)
        return total


def attention_flops(config: TransformerConfig, pattern: Pattern, projected_queries: int, projected_keys: int) -> int:
    projections = projected_queries + 2 * projected_keys + pattern.queries.tokens
    return 2 * config.width * (projections * config.width + 2 * pattern.pairs)


def feedforward_flops(config: TransformerConfig, tokens: int) -> int:
    return 4 * tokens * config.width * config.feedforward_width


def initialise_like_bert(module: nn.Module, std: float = BERT_STD) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=std)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)
