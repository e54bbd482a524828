"""BERT's post-norm transformer over flat states."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.core.renaming import former_keywords
from pipeline.config.model import BERT_STD, TransformerConfig
from pipeline.layers.kernels.attention import KeyValueCache, attend
from pipeline.layers.kernels.dropout import Dropout, dropout
from pipeline.layers.kernels.masks import AttentionMask, Subset
from pipeline.layers.runtime.buckets import in_buckets
from pipeline.layers.runtime.execution import count_flops
from pipeline.layers.runtime.stacks import Layer, StackInputs, run_stack


class LayerNorm(nn.LayerNorm):
    """Computes in fp32 whatever the type of its weights, so the residual stream is fp32 under every strategy."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)


class Attention(nn.Module):
    """An attention sub-layer with its residual and norm."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_kernel, self.head_width = config.attention_kernel, config.width // config.heads
        self.query = nn.Linear(config.width, config.attention_width)
        self.key_value = nn.Linear(config.width, 2 * config.attention_width)
        self.output = nn.Linear(config.attention_width, config.width)
        self.norm = LayerNorm(config.width, config.norm_eps)

    def forward(
        self,
        states: Tensor,
        memory: Tensor,
        mask: AttentionMask,
        query_rows: Tensor | None = None,
        key_rows: Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """`states` attend to `memory`. Given rows, the sequences are those rows, and each row is projected once."""
        query, key_value = self.project(states, memory)
        if query_rows is not None:
            query, states = query.index_select(0, query_rows), states.index_select(0, query_rows)
        if key_rows is not None:
            key_value = key_value.index_select(0, key_rows)
        return self.norm(states + self.branch(query, key_value, mask, cache))

    def project(self, states: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Queries, and keys with values. Compiled for a GPU, joining the weights is part of casting them, and free."""
        is_plain = type(self.query) is type(self.key_value) is nn.Linear  # An adapter is not among the weights.
        if states is memory and is_plain and states.is_cuda and torch.compiler.is_compiling():
            weight = torch.cat([self.query.weight, self.key_value.weight])
            joined = F.linear(states, weight, torch.cat([self.query.bias, self.key_value.bias]))
            query, key_value = joined.split([self.config.attention_width, 2 * self.config.attention_width], 1)
            return query, key_value
        return self.query(states), self.key_value(memory)

    def branch(
        self,
        query: Tensor,
        key_value: Tensor,
        mask: AttentionMask,
        cache: KeyValueCache | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """What is added to the residual stream, from projected queries, keys and values."""
        config = self.config
        key, value = key_value.unflatten(1, (2, config.kept_heads, -1)).unbind(1)
        mixed = attend(
            query.unflatten(1, (config.kept_heads, -1)),
            key,
            value,
            mask,
            dropout=config.attention_dropout if self.training and config.dropout else 0.0,
            bias=bias,
            cache=cache,
            kernel=self.attention_kernel,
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


class EncoderLayer(Layer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feedforward = FeedForward(config)

    def forward(
        self, states: Tensor, mask: AttentionMask, rows: Tensor | None = None, keep: Subset | None = None
    ) -> Tensor:
        if keep is None:
            return self.feedforward(self.attention(states, states, mask, rows, rows))
        kept = states.index_select(0, keep.rows if rows is None else rows.index_select(0, keep.rows))
        return self.feedforward(self.attention(kept, states, keep.mask, None, rows))

    def on_all_tokens(self, states: Tensor, mask: AttentionMask) -> Tensor:
        return self.feedforward(self.attention(states, states, mask))


class Encoder(nn.Module):
    """A stack of transformer layers over sequences without padding."""

    in_buckets: Callable[[Any, Tensor, AttentionMask], Tensor] | None = None
    """A caller's own way to run a layer on all tokens, for training at a few fixed shapes. `train` does not set it."""

    def __init__(self, config: TransformerConfig, layers: int) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(layers))

    @former_keywords(pattern="mask")
    def forward(
        self, states: Tensor, mask: AttentionMask, rows: Tensor | None = None, keep: Subset | None = None
    ) -> Tensor:
        """Encode flat `(tokens, width)` states.

        With `rows`, the sequences are made of those rows of `states`, and a row that many sequences share goes
        through the first layer's projections once. With `keep`, the last layer computes and returns only that subset.
        """
        inputs = StackInputs(states, mask, rows, keep)
        if self.in_buckets and self.training and mask.kind == "full":
            output = self._through_in_buckets(inputs, self.in_buckets)
        else:
            (output,) = run_stack(self.layers, inputs)
        count_flops(lambda: self.flops(mask, None if rows is None else len(states), keep), output)
        return output

    def _through_in_buckets(self, inputs: StackInputs, run: Callable[[Any, Tensor, AttentionMask], Tensor]) -> Tensor:
        padded = in_buckets(inputs)
        states = padded.states
        for number, layer in enumerate(self.layers):
            own = padded.at(number, len(self.layers), states)
            states = run(layer, states, own.mask) if own.rows is None and own.keep is None else own.through(layer)[0]
        return states[: (inputs.keep or inputs).mask.queries.tokens]

    @former_keywords(pattern="mask")
    def flops(self, mask: AttentionMask, shared_rows: int | None = None, keep: Subset | None = None) -> int:
        """Forward FLOPs of the matrix products on real tokens."""
        total = 0
        for number in range(1, len(self.layers) + 1):
            subset = keep if number == len(self.layers) else None
            seen = subset.mask if subset else mask
            projected = shared_rows if shared_rows and number == 1 else mask.keys.tokens
            total += attention_flops(self.config, seen, seen.queries.tokens if subset else projected, projected)
            total += feedforward_flops(self.config, seen.queries.tokens)
        return total


def layer_flops(config: TransformerConfig, mask: AttentionMask) -> int:
    tokens = mask.queries.tokens
    return attention_flops(config, mask, tokens, tokens) + feedforward_flops(config, tokens)


def attention_flops(config: TransformerConfig, mask: AttentionMask, projected_queries: int, projected_keys: int) -> int:
    projections = projected_queries + 2 * projected_keys + mask.queries.tokens
    return 2 * config.attention_width * (projections * config.width + 2 * mask.pairs)


def feedforward_flops(config: TransformerConfig, tokens: int) -> int:
    return 4 * tokens * config.width * config.feedforward_width


def initialise_like_bert(module: nn.Module, std: float = BERT_STD) -> None:
    """For `nn.Module.apply`: normal weights for linear layers and embeddings, and zero biases."""
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=std)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)
