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

from datamodules.loading import to_device
from pipeline.layers.attention import KeyValueCache, Pattern
from pipeline.layers.decoder import TextDecoder
from pipeline.layers.joining import Joint
from pipeline.layers.packing import Packing, pack
from pipeline.models.transfer import CausalTransfer, Inputs, Transfer


class Decoding(NamedTuple):
    """Captions being written, `beams` neighbouring ones for each clip."""

    step: Callable[[Tensor, int], Tensor]
    """From each caption's latest token and its position, `(captions, vocabulary)` logits of the next."""
    caches: list[KeyValueCache]


@dataclass(frozen=True)
class DecoderWriter:
    """With the model's own decoder, or else a new one."""

    transfer: Transfer

    def new_head(self, network: Any, layers: int, vocabulary_size: int) -> dict[str, nn.Module]:
        if self.transfer.own_decoder(network) is not None:
            return {}
        config, words = network.config, self.transfer.word_table(network)
        if words is None:
            words = nn.Parameter(torch.randn(vocabulary_size, config.width) * config.initial_std)
        head: dict[str, nn.Module] = {"decoder": TextDecoder(config, layers, words, self.transfer.data.max_tokens)}
        if (width := self.transfer.width(network, "frames")) != config.width:
            head["memory"] = nn.Linear(width, config.width)
        network.draw_weights(nn.ModuleDict(head))
        return head

    def parts(self, network: Any) -> list[nn.Module]:
        own = self.transfer.own_decoder(network)
        return [
            *self.transfer.parts(network, "pairs" if self.transfer.remembers_words else "frames"),
            *filter(None, [own]),
        ]

    def lay_out(self, inputs: Inputs, captions: Sequence[np.ndarray]) -> Any:
        ids, tokens = pack(captions)
        return ids, Pattern.causal(tokens), Pattern.full(tokens, self.transfer.memory_layout(inputs))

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
        to_memory = Pattern.full(by_clip, self.transfer.memory_layout(inputs))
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
        return self.transfer.own_decoder(network) or network.head["decoder"]

    def _memory(self, network: Any, inputs: Inputs) -> Tensor:
        memory = self.transfer.memory(network, inputs)
        return network.head["memory"](memory) if "memory" in getattr(network, "head", ()) else memory


@dataclass(frozen=True)
class CausalWriter:
    transfer: CausalTransfer

    def new_head(self, network: Any, layers: int, vocabulary_size: int) -> dict[str, nn.Module]:
        return {}

    def parts(self, network: Any) -> list[nn.Module]:
        return [*network.encoder_parts(), self.transfer.word_head(network)]

    def lay_out(self, inputs: Inputs, captions: Sequence[np.ndarray]) -> Any:
        (ids, tokens), parts = pack(captions), self.transfer.prefix_lengths(inputs)
        joint, prefix = Joint.of(*parts, tokens.lengths), torch.stack(parts).sum(0)
        words = ids, tokens.position, prefix.index_select(0, tokens.sequence)
        return words, joint.rows, Pattern.causal(joint.pattern.queries, prefix), joint.part_rows[-1]

    def states(self, network: Any, inputs: Inputs, layout: Any) -> Tensor:
        transfer, (words, rows, causal, caption_rows) = self.transfer, layout
        embedded = torch.cat([transfer.embed_prefix(network, inputs), transfer.embed_caption(network, *words)])
        states = transfer.run_layers(network, embedded.index_select(0, rows), causal)
        return states.index_select(0, caption_rows)

    def logits(self, network: Any, states: Tensor) -> Tensor:
        return self.transfer.word_logits(network, states)

    def losses(self, network: Any, states: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        return self.transfer.word_losses(network, states, labels, label_smoothing)

    def start(self, network: Any, inputs: Inputs, beams: int) -> Decoding:
        """`inputs` are on the CPU, where the prefix is laid out with no wait for the device."""
        transfer = self.transfer
        layers: Any = transfer.layers(network)
        inputs, joint = to_device((inputs, Joint.of(*transfer.prefix_lengths(inputs))), network.device)
        prefix, states, caches = joint.pattern.queries, transfer.embed_prefix(network, inputs)[joint.rows], []
        for layer in layers:
            held = prefix.pad(layer.attention.key_value(states)).unflatten(2, (2, network.config.heads, -1)).unbind(2)
            caches.append(KeyValueCache(*(part.repeat_interleave(beams, 0) for part in (*held, prefix.real))))
            states = layer.feedforward(layer.attention(states, states, joint.pattern))
        lengths, alone = (
            prefix.lengths.long().repeat_interleave(beams),
            _alone(prefix.sequences * beams, network.device),
        )

        def step(ids: Tensor, position: int) -> Tensor:
            states = transfer.embed_caption(network, ids, torch.full_like(ids, position), lengths)
            for layer, cache in zip(layers, caches, strict=True):
                states = layer.feedforward(layer.attention(states, states, alone, cache=cache))
            return self.logits(network, states)

        return Decoding(step, caches)


def writer_for(transfer: Transfer) -> DecoderWriter | CausalWriter:
    return CausalWriter(transfer) if isinstance(transfer, CausalTransfer) else DecoderWriter(transfer)


def _alone(captions: int, device: torch.device) -> Pattern:
    return to_device(Pattern.full(Packing.of([1] * captions)), device)
