"""ActBERT's tangled block, in which the actions choose what each stream learns of the others."""

import torch
from torch import Tensor, nn

from pipeline.layers.kernels.attention import attend
from pipeline.layers.kernels.dropout import dropout
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.transformer import FeedForward, Layer, LayerNorm, TransformerConfig, feedforward_flops
from pipeline.models.actbert.config import ActBERTConfig
from pipeline.models.actbert.layout import Stream, Tangle


class StreamPart(nn.Module):
    """One stream's weights in a tangled block: into the shared width, back out of it, and its own feed-forward."""

    def __init__(self, stream: TransformerConfig, tangled_width: int) -> None:
        super().__init__()
        self.config = stream
        self.query = nn.Linear(stream.width, tangled_width)
        self.key_value = nn.Linear(stream.width, 2 * tangled_width)
        self.output = nn.Linear(tangled_width, stream.width)
        self.norm = LayerNorm(stream.width, stream.norm_eps)
        self.feedforward = FeedForward(stream)

    def forward(self, states: Tensor, mixed: Tensor) -> Tensor:
        return self.feedforward(self.norm(states + dropout(self.output(mixed), self.config.dropout, self.training)))


class TangledBlock(Layer):
    def __init__(self, config: ActBERTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.tangled_width
        self.attention_kernel, self.head_width = config.attention_kernel, width // config.tangled_heads
        self.text, self.actions = StreamPart(config, width), StreamPart(config, width)
        self.regions = StreamPart(config.region_stream, width)
        self.word_cues = nn.Linear(width, 2 * width)
        self.region_cues = nn.Linear(width, 2 * width)

    def forward(self, text: Tensor, actions: Tensor, regions: Tensor, tangle: Tangle) -> tuple[Tensor, Tensor, Tensor]:
        text_keys, region_keys = self.text.key_value(text), self.regions.key_value(regions)
        action_queries = self.actions.query(actions)
        # The paper's c_w and c_r: what each action finds among the words and among the regions, as keys and values.
        from_words = self.word_cues(self._attend(action_queries, text_keys, tangle.text.from_actions))
        from_regions = self.region_cues(self._attend(action_queries, region_keys, tangle.regions.from_actions))

        def mixed(queries: Tensor, own: Tensor, extra: Tensor, stream: Stream) -> Tensor:
            return self._attend(queries, torch.cat([own, extra]).index_select(0, stream.key_rows), stream.tangled)

        return (
            self.text(text, mixed(self.text.query(text), text_keys, from_regions, tangle.text)),
            self.actions(actions, mixed(action_queries, self.actions.key_value(actions), from_words, tangle.actions)),
            self.regions(regions, mixed(self.regions.query(regions), region_keys, from_words, tangle.regions)),
        )

    def flops(self, tangle: Tangle) -> int:
        width = self.config.tangled_width
        total = 8 * len(tangle.actions.rows) * width**2
        total += 4 * width * (tangle.text.from_actions.pairs + tangle.regions.from_actions.pairs)
        for part, stream in zip((self.text, self.actions, self.regions), tangle.streams, strict=True):
            total += 4 * width * (2 * len(stream.rows) * part.config.width + stream.tangled.pairs)
            total += feedforward_flops(part.config, len(stream.rows))
        return total

    def _attend(self, query: Tensor, key_value: Tensor, mask: AttentionMask) -> Tensor:
        config = self.config
        key, value = key_value.unflatten(1, (2, config.tangled_heads, -1)).unbind(1)
        dropout = config.attention_dropout if self.training and config.dropout else 0.0
        query = query.unflatten(1, (config.tangled_heads, -1))
        return attend(query, key, value, mask, dropout=dropout, kernel=self.attention_kernel).flatten(1)
