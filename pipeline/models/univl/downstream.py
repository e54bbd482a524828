"""UniVL downstream: its two encoders alone, or the cross encoder, which also feeds its own decoder."""

from typing import Any

from torch import Tensor

from pipeline.models.common.downstream import Downstream, Inputs, Views


class UniVLDownstream(Downstream):
    text_part = "text_encoder"
    frame_part = "video_encoder"
    match_parts = ("pair_scorer",)

    def pair_views(self, network: Any, inputs: Inputs) -> Views:
        pairs = inputs.pairs
        words = network.text_encoder(pairs.ids, pairs.text)
        frames = self.video_states(network, inputs)
        return Views(network.cross_encoder(words, frames, pairs, pairs.joint, pairs.joint.firsts))

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        return network.pair_scorer(self.pair_views(network, inputs).states)

    def precompute_video(self, network: Any, inputs: Inputs) -> Tensor:
        return network.video_encoder(network.features(inputs.video), inputs.frames)
