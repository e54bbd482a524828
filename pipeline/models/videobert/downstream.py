"""VideoBERT downstream: a clip alone is its visual words beside an empty text."""

from typing import Any

from torch import Tensor

from pipeline.models.common.downstream import Downstream, Inputs


class VideoBERTDownstream(Downstream):
    text_part = "text_encoder"
    match_parts = ("match_head",)

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        states = network.encode_words(inputs.pairs, self.video_states(network, inputs))
        return network.match_head(states.summary).float().diff().squeeze(1)

    def precompute_video(self, network: Any, inputs: Inputs) -> Tensor:
        return network.visual_ids(network.features(inputs.video))
