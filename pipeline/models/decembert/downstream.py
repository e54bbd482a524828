"""DeCEMBERT downstream: a task's text takes the narration's place, beside the frames and their dense captions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.layers.kernels.masks import AttentionMask
from pipeline.models.common.downstream import CausalDownstream, Inputs, Members, Seen, Texts
from pipeline.models.common.pairs import PairStates
from pipeline.models.decembert.batch import NARRATION_TYPE, Sequences

_SEQUENCES_AT_ONCE = 128
"""Few, because dense captions make them long."""


class DeCEMBERTDownstream(CausalDownstream):
    match_parts = ("match_head",)

    def lay_out(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members) -> Inputs:
        dense, counts = [one.clip.dense_ids(self.tokenizer) for one in seen], [len(one.video) for one in seen]
        sequences = Sequences.of(counts, dense, [texts[text] for text in members[0]], members[1])
        return replace(super().lay_out(texts, seen, members), side=sequences)

    def encode(self, network: Any, inputs: Inputs) -> PairStates:
        joint = inputs.side.joint
        states, _ = network.encode(self.video_states(network, inputs), inputs.side)
        frames, _, words = joint.split(states)
        return PairStates(words, frames, joint.mask.queries.mean(states))

    def text_states(self, network: Any, texts: Texts) -> Tensor:
        tokens = texts.mask.queries
        words = self.embed_caption(network, texts.ids, tokens.position, torch.zeros_like(texts.ids))
        return tokens.mean(self.run_layers(network, words, texts.mask))

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        return network.match_head(self.encode(network, inputs).summary).float().diff().squeeze(1)

    def precompute_video(self, network: Any, inputs: Inputs) -> Tensor:
        return network.video_encoder(network.features(inputs.video), inputs.frames)

    def texts_at_once(self, seen: Sequence[Seen]) -> int:
        return _SEQUENCES_AT_ONCE // len(seen)

    def prefix_lengths(self, inputs: Inputs) -> list[Tensor]:
        """The frames, then their dense captions."""
        frames = inputs.frames.queries.lengths
        return [frames, inputs.side.joint.mask.queries.lengths - frames - inputs.pairs.text.queries.lengths]

    def embed_prefix(self, network: Any, inputs: Inputs) -> Tensor:
        sequences, dense = inputs.side, slice(len(inputs.side.joint.part_rows[1]))
        words = network.embed_words(sequences.ids[dense], sequences.positions[dense], sequences.types[dense])
        return torch.cat([self.video_states(network, inputs), words])

    def embed_caption(self, network: Any, ids: Tensor, positions: Tensor, prefix_lengths: Tensor) -> Tensor:
        return network.embed_words(ids, positions + prefix_lengths, torch.full_like(ids, NARRATION_TYPE))

    def run_layers(self, network: Any, states: Tensor, mask: AttentionMask) -> Tensor:
        return network.run_layers(states, mask, None)[0]
