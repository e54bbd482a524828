"""The two ways in which a model writes a caption: with a decoder, or with its encoder under a causal mask.

Each gives the loss of every token of whole captions for training, and logits a token at a time from a key-value cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.workers.loading import to_device
from pipeline.layers.decoder import TextDecoder
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.attention import KeyValueCache
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack
from pipeline.models.common.downstream import CausalDownstream, Downstream, Inputs


class Decoding(NamedTuple):
    """Captions being written, `beams` neighbouring ones for each clip."""

    step: Callable[[Tensor, int], Tensor]
    """From each caption's latest token and its position, `(captions, vocabulary)` logits of the next."""
    caches: list[KeyValueCache]


@dataclass(frozen=True)
class DecoderWriter:
    """With the model's own decoder, or else a new one."""

    downstream: Downstream

    def new_head(self, network: Any, layers: int, vocabulary_size: int) -> dict[str, nn.Module]:
        if self.downstream.own_decoder(network) is not None:
            return {}
        config, words = network.config, self.downstream.word_table(network)
        if words is None:
            words = nn.Parameter(torch.randn(vocabulary_size, config.width) * config.initial_std)
        head: dict[str, nn.Module] = {"decoder": TextDecoder(config, layers, words, self.downstream.data.max_tokens)}
        if (width := self.downstream.width(network, "frames")) != config.width:
            head["memory"] = nn.Linear(width, config.width)
        network.draw_weights(nn.ModuleDict(head))
        return head

    def parts(self, network: Any) -> list[nn.Module]:
        own = self.downstream.own_decoder(network)
        return [
            *self.downstream.parts(network, "pairs" if self.downstream.remembers_words else "frames"),
            *filter(None, [own]),
        ]

    def lay_out(self, inputs: Inputs, captions: Sequence[np.ndarray]) -> Any:
        ids, tokens = pack(captions)
        return ids, AttentionMask.causal(tokens), AttentionMask.full(tokens, self.downstream.memory_layout(inputs))

    def states(self, network: Any, inputs: Inputs, layout: Any) -> Tensor:
        ids, causal, to_memory = layout
        return self._decoder(network)(ids, causal, self._memory(network, inputs), to_memory)

    def logits(self, network: Any, states: Tensor) -> Tensor:
        return self._decoder(network).head(states)

    def losses(self, network: Any, states: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        return self._decoder(network).head(states, labels, label_smoothing)

    def start(self, network: Any, inputs: Inputs, beams: int) -> Decoding:
        """`inputs` are on the CPU."""
        decoder: Any = self._decoder(network)
        inputs = to_device(inputs, network.device)
        memory, clips = self._memory(network, inputs), inputs.frames.queries.sequences
        layers, alone = decoder.decoder.layers, _alone(clips * beams, network.device)
        # A clip's beams are one sequence of queries, so its memory is projected once and never repeated.
        by_clip = to_device(Packing.of([beams] * clips), network.device)
        to_memory = AttentionMask.full(by_clip, self.downstream.memory_layout(inputs))
        remembered, caches = (
            [layer.memory_attention.key_value(memory) for layer in layers],
            [KeyValueCache() for _ in layers],
        )

        def step(ids: Tensor, position: int) -> Tensor:
            states = decoder.placement(F.embedding(ids, decoder.words), torch.full_like(ids, position))
            for layer, key_value, cache in zip(layers, remembered, caches, strict=True):
                states, cross = layer.attention(states, states, alone, cache=cache), layer.memory_attention
                states = layer.feedforward(cross.norm(states + cross.branch(cross.query(states), key_value, to_memory)))
            return self.logits(network, states)

        return Decoding(step, caches)

    def _decoder(self, network: Any) -> TextDecoder:
        return self.downstream.own_decoder(network) or network.head["decoder"]

    def _memory(self, network: Any, inputs: Inputs) -> Tensor:
        memory = self.downstream.memory(network, inputs)
        return network.head["memory"](memory) if "memory" in getattr(network, "head", ()) else memory


@dataclass(frozen=True)
class CausalWriter:
    downstream: CausalDownstream

    def new_head(self, network: Any, layers: int, vocabulary_size: int) -> dict[str, nn.Module]:
        return {}

    def parts(self, network: Any) -> list[nn.Module]:
        return [*network.encoder_parts(), self.downstream.word_head(network)]

    def lay_out(self, inputs: Inputs, captions: Sequence[np.ndarray]) -> Any:
        (ids, tokens), parts = pack(captions), self.downstream.prefix_lengths(inputs)
        joint, prefix = Joint.of(*parts, tokens.lengths), torch.stack(parts).sum(0)
        words = ids, tokens.position, prefix.index_select(0, tokens.sequence)
        return words, joint.rows, AttentionMask.causal(joint.mask.queries, prefix), joint.part_rows[-1]

    def states(self, network: Any, inputs: Inputs, layout: Any) -> Tensor:
        downstream, (words, rows, causal, caption_rows) = self.downstream, layout
        embedded = torch.cat([downstream.embed_prefix(network, inputs), downstream.embed_caption(network, *words)])
        states = downstream.run_layers(network, embedded.index_select(0, rows), causal)
        return states.index_select(0, caption_rows)

    def logits(self, network: Any, states: Tensor) -> Tensor:
        return self.downstream.word_logits(network, states)

    def losses(self, network: Any, states: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        return self.downstream.word_losses(network, states, labels, label_smoothing)

    def start(self, network: Any, inputs: Inputs, beams: int) -> Decoding:
        """`inputs` are on the CPU, where the prefix is laid out with no wait for the device."""
        downstream = self.downstream
        layers: Any = downstream.layers(network)
        inputs, joint = to_device((inputs, Joint.of(*downstream.prefix_lengths(inputs))), network.device)
        prefix, states, caches = joint.mask.queries, downstream.embed_prefix(network, inputs)[joint.rows], []
        for layer in layers:
            held = (
                prefix.pad(layer.attention.key_value(states)).unflatten(2, (2, network.config.kept_heads, -1)).unbind(2)
            )
            caches.append(KeyValueCache(*(part.repeat_interleave(beams, 0) for part in (*held, prefix.real))))
            states = layer.feedforward(layer.attention(states, states, joint.mask))
        lengths, alone = (
            prefix.lengths.long().repeat_interleave(beams),
            _alone(prefix.sequences * beams, network.device),
        )

        def step(ids: Tensor, position: int) -> Tensor:
            states = downstream.embed_caption(network, ids, torch.full_like(ids, position), lengths)
            for layer, cache in zip(layers, caches, strict=True):
                states = layer.feedforward(layer.attention(states, states, alone, cache=cache))
            return self.logits(network, states)

        return Decoding(step, caches)


def writer_for(downstream: Downstream) -> DecoderWriter | CausalWriter:
    return CausalWriter(downstream) if isinstance(downstream, CausalDownstream) else DecoderWriter(downstream)


def _alone(captions: int, device: torch.device) -> AttentionMask:
    return to_device(AttentionMask.full(Packing.of([1] * captions)), device)
