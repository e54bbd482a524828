"""CBT downstream: heads and a caption decoder read the visual transformer's states."""

from typing import Any

from torch import Tensor

from pipeline.models.common.downstream import Downstream, Inputs


class CBTDownstream(Downstream):
    text_part = "text_encoder"
    frame_part = "video_encoder"
    match_parts = ("pair_scorer",)
    remembers_words = False

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        return network.pair_scores(inputs.pairs, self.video_states(network, inputs))

    def precompute_video(self, network: Any, inputs: Inputs) -> Tensor:
        return network.video_encoder(network.features(inputs.video), inputs.frames)
