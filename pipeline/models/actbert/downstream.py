"""ActBERT downstream: all three streams, with the actions standing for the frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.models.actbert.batch import RegionInputs
from pipeline.models.actbert.layout import Tangle
from pipeline.models.actbert.network import States
from pipeline.models.common.downstream import Downstream, Inputs, Members, Seen, Views
from pipeline.models.common.pairs import PairStates


class ActBERTDownstream(Downstream):
    text_part = "text_encoder"
    match_parts = ("match_head",)

    def lay_out(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members) -> Inputs:
        inputs, regions = super().lay_out(texts, seen, members), RegionInputs.of([one.clip.regions for one in seen])
        pairs = inputs.pairs
        tangle = Tangle.of(pairs.text.queries, pairs.frames.queries, regions.packing, pairs.text_of, pairs.clip_of)
        return replace(inputs, side=(regions, tangle))

    def encode(self, network: Any, inputs: Inputs) -> PairStates:
        (text, actions, _), tangle = self._streams(network, inputs), inputs.side[1]
        summary = text.index_select(0, tangle.text.firsts) + actions.index_select(0, tangle.actions.firsts)
        return PairStates(text, actions, summary)

    def clip_views(self, network: Any, inputs: Inputs) -> Views:
        """With the text stream's first state, as the regions reach that stream first."""
        return self.pair_views(network, inputs)

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        return -network.match_head(self._streams(network, inputs), inputs.side[1]).diff().squeeze(1)

    def _streams(self, network: Any, inputs: Inputs) -> States:
        regions, tangle = inputs.side
        apart = States(
            network.read_text(inputs.pairs.ids, inputs.pairs.text),
            network.action_encoder.embed(network.features(inputs.video), inputs.frames.queries),
            network.region_encoder.embed(regions.features, regions.boxes),
        )
        return network.entangle(apart, tangle)
