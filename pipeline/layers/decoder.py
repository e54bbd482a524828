"""A causal text decoder that attends to an encoder's states."""

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.embeddings import PositionEmbeddings
from pipeline.layers.heads import TiedHead
from pipeline.layers.kernels.attention import KeyValueCache
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.runtime.execution import count_flops
from pipeline.layers.runtime.stacks import Memory, StackInputs, run_stack
from pipeline.layers.transformer import (
    Attention,
    FeedForward,
    Layer,
    TransformerConfig,
    attention_flops,
    feedforward_flops,
)


class DecoderLayer(Layer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.memory_attention = Attention(config)
        self.feedforward = FeedForward(config)

    def forward(
        self,
        states: Tensor,
        causal: AttentionMask,
        memory: Tensor,
        to_memory: AttentionMask,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        states = self.attention(states, states, causal, cache=cache)
        return self.feedforward(self.memory_attention(states, memory, to_memory))


class Decoder(nn.Module):
    def __init__(self, config: TransformerConfig, layers: int) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(layers))

    def forward(
        self,
        states: Tensor,
        causal: AttentionMask,
        memory: Tensor,
        to_memory: AttentionMask,
        caches: list[KeyValueCache] | None = None,
    ) -> Tensor:
        """Decode flat `(tokens, width)` states. With a cache for each layer, pass one new token a sequence."""
        if not caches:
            (states,) = run_stack(self.layers, StackInputs(states, causal, memory=Memory(memory, to_memory)))
            count_flops(lambda: self.flops(causal, to_memory), states)
            return states
        for layer, cache in zip(self.layers, caches, strict=True):
            states = layer(states, causal, memory, to_memory, cache)
        return states

    def flops(self, causal: AttentionMask, to_memory: AttentionMask) -> int:
        tokens = causal.queries.tokens
        own = attention_flops(self.config, causal, tokens, tokens)
        memory = attention_flops(self.config, to_memory, tokens, to_memory.keys.tokens)
        return len(self.layers) * (own + memory + feedforward_flops(self.config, tokens))


class TextDecoder(nn.Module):
    """It shares an encoder's word table, and its position table too if given one. The norm and head are its own."""

    def __init__(self, config: TransformerConfig, layers: int, words: Tensor, positions: nn.Embedding | int) -> None:
        super().__init__()
        self.words = words
        self.placement = PositionEmbeddings(
            config, positions if isinstance(positions, int) else positions.num_embeddings
        )
        if not isinstance(positions, int):
            self.placement.positions.weight = positions.weight
        self.decoder = Decoder(config, layers)
        self.head = TiedHead(config, words)

    def forward(self, ids: Tensor, causal: AttentionMask, memory: Tensor, to_memory: AttentionMask) -> Tensor:
        states = self.placement(F.embedding(ids, self.words), causal.queries.position)
        return self.decoder(states, causal, memory, to_memory)

    def flops(self, causal: AttentionMask, to_memory: AttentionMask) -> int:
        """With the head on every token."""
        return self.decoder.flops(causal, to_memory) + causal.queries.tokens * self.head.flops_per_row
