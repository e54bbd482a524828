"""VideoBERT downstream: a clip alone is its visual words beside an empty text."""

from typing import Any

from torch import Tensor

from pipeline.models.common.downstream import Downstream, Inputs


class VideoBERTDownstream(Downstream):
    text_part = "text_encoder"
    match_parts = ("match_head",)

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        return network.match_head(self.encode(network, inputs).summary).float().diff().squeeze(1)
