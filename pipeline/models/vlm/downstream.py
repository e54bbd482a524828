"""VLM downstream: isolated attention reads a clip or a text, full attention a pair, and causal attention writes."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.common.downstream import CausalDownstream, Inputs, Texts


class VLMDownstream(CausalDownstream):
    text_part = "bert"

    def frame_states(self, network: Any, inputs: Inputs) -> Tensor:
        if self.subtitles:
            return super().frame_states(network, inputs)
        states, joint = network.encode_video(inputs.video, inputs.frames.queries)
        return states.index_select(0, joint.part_rows[0])

    def text_states(self, network: Any, texts: Texts) -> Tensor:
        return network.embed_text(*texts)

    def prefix_lengths(self, inputs: Inputs) -> list[Tensor]:
        """`[CLS] frames [SEP]`."""
        frames = inputs.frames.queries.lengths
        return [torch.ones_like(frames), frames, torch.ones_like(frames)]

    def embed_prefix(self, network: Any, inputs: Inputs) -> Tensor:
        leads = inputs.pairs.ids[:1].expand(inputs.frames.queries.sequences)
        frames = network.placed_frames(network.video_mlp(network.features(inputs.video)), inputs.frames.queries)
        return torch.cat([network.placed_text(leads, torch.zeros_like(leads)), frames])

    def embed_caption(self, network: Any, ids: Tensor, positions: Tensor, prefix_lengths: Tensor) -> Tensor:
        return network.placed_text(ids, positions + 1)

    def word_head(self, network: Any) -> nn.Module:
        return network.token_head

    def word_logits(self, network: Any, states: Tensor) -> Tensor:
        return network.token_head(states)[1]

    def word_losses(self, network: Any, states: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        return network.token_head(states, labels, label_smoothing)[1].cross_entropy
