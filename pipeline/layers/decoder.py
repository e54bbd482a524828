"""A causal text decoder that attends to an encoder's states."""

from torch import Tensor, nn

from pipeline.layers.attention import KeyValueCache, Pattern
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
        self, states: Tensor, causal: Pattern, memory: Tensor, to_memory: Pattern, cache: KeyValueCache | None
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
        causal: Pattern,
        memory: Tensor,
        to_memory: Pattern,
        caches: list[KeyValueCache] | None = None,
    ) -> Tensor:
        """Decode flat `(tokens, width)` states. With a cache for each layer, pass one new token a sequence."""
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            states = layer.run(states, causal, memory, to_memory, caches[number] if caches else None)
        return states

    def flops(self, causal: Pattern, to_memory: Pattern) -> int:
        tokens = causal.queries.tokens
        own = attention_flops(self.config, causal, tokens, tokens)
        memory = attention_flops(self.config, to_memory, tokens, to_memory.keys.tokens)
        return len(self.layers) * (own + memory + feedforward_flops(self.config, tokens))
