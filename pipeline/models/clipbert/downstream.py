"""ClipBERT downstream: BERT reads each short clip alone, and a head's logits are fused over the clips."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.layers.heads import fuse_logits
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack, ranges
from pipeline.models.common.downstream import Downstream, Inputs, Members, Seen, Views
from pipeline.models.common.pairs import PAIRS_AT_ONCE, Pairs


class ClipBERTDownstream(Downstream):
    text_part = "bert"
    match_parts = ("match_head",)
    clip_pooling = pair_pooling = "logits"
    remembers_words = False

    def lay_out(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members) -> Inputs:
        """A sequence for each pair and each short clip of its video. `side` says which belong to one pair."""
        (video, rows), (text_of, clip_of) = pack([one.video for one in seen]), members
        counts = rows.lengths.numpy()[clip_of]
        each = np.repeat(text_of, counts), ranges(rows.offsets.numpy()[clip_of], counts)
        cells = self.model.grid_side(video.shape[-3]) * self.model.grid_side(video.shape[-2])
        pairs = Pairs.of(texts, [cells] * len(video), each)
        return Inputs(video, AttentionMask.full(rows), pairs, Packing.of(counts))

    def frame_states(self, network: Any, inputs: Inputs) -> Tensor:
        pairs, cells = inputs.pairs, self.video_states(network, inputs).flatten(0, 1)
        return network.encode(pairs.ids, pairs.text.queries, cells, pairs.joint, pairs.joint.firsts)

    def pair_views(self, network: Any, inputs: Inputs) -> Views:
        return Views(self.frame_states(network, inputs), inputs.side)

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        logits = network.match_head(self.frame_states(network, inputs))
        return fuse_logits(logits, inputs.side, self.model.clip_fusion).diff().squeeze(1)

    def precompute_video(self, network: Any, inputs: Inputs) -> Tensor:
        """`(short clips, cells, width)`."""
        return network.grid_embedding(network.features(inputs.video)).unflatten(0, (len(inputs.video), -1))

    def texts_at_once(self, seen: Sequence[Seen]) -> int:
        return PAIRS_AT_ONCE // sum(len(one.video) for one in seen)
