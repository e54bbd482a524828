"""Scoring many pairs of a text and a clip, a chunk at a time, by the `Downstream.match` that fine-tuning trains."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from datamodules.workers.loading import to_device
from pipeline.models.common.base import Network
from pipeline.models.common.downstream import Downstream, Inputs, Members, Seen
from pipeline.models.common.pairs import PAIRS_AT_ONCE
from pipeline.models.common.registry import find_architecture

Score = Callable[[Network, Inputs], Tensor]

_VALUES_AT_ONCE = 3 * 2**22
"""Of the clips that are encoded together: 4 million pixels."""


class RanksByMatch(Network):
    """A PairRanker whose scores are those of its architecture's `Downstream.match`."""

    architecture: ClassVar[str]

    def score_pairs(self, texts: Sequence[np.ndarray], clips: Sequence[object]) -> Tensor:
        downstream_class = find_architecture(self.architecture).downstream_class
        assert downstream_class is not None
        # Only speech needs the recipe's `data` section and the times of the rows.
        downstream = downstream_class(self.config, None, self.tokenizer)
        return score_matrix(self, downstream, texts, [Seen(clip, np.empty((0, 2))) for clip in clips])


def score_matrix(
    network: Network,
    downstream: Downstream,
    texts: Sequence[np.ndarray],
    seen: Sequence[Seen],
    score: Score | None = None,
) -> Tensor:
    """`(texts, clips)` on the network's device."""
    members = np.repeat(np.arange(len(texts)), len(seen)), np.tile(np.arange(len(seen)), len(texts))
    at_once = max(1, downstream.texts_at_once(seen)) * len(seen)
    return score_listed(network, downstream, texts, seen, members, score, at_once).view(len(texts), len(seen))


def score_listed(
    network: Network,
    downstream: Downstream,
    texts: Sequence[np.ndarray],
    seen: Sequence[Seen],
    members: Members,
    score: Score | None = None,
    at_once: int = PAIRS_AT_ONCE,
) -> Tensor:
    """`(pairs,)` by `score`, or else by `match`. A backbone sees each clip once, however many chunks hold it."""
    pairs, precomputed = len(members[0]), []
    # Not if it is inherited, as a subclass may read the video in its own way.
    if pairs and score is None and "precompute_video" in vars(type(downstream)):
        precomputed = _precomputed(network, downstream, texts[0], seen)
        seen = [_with_video(one, one.video[..., :0]) for one in seen]  # Or each chunk would copy the pixels.
    elif network.backbone is not None and pairs > at_once:
        seen = [_with_features(network, one) for one in seen]
    scores = [torch.empty(0, device=network.device)]
    for first in range(0, pairs, at_once):
        (some_texts, text_of), (some_clips, clip_of) = (
            np.unique(side[first : first + at_once], return_inverse=True) for side in members
        )
        inputs = downstream.matches([texts[n] for n in some_texts], [seen[n] for n in some_clips], (text_of, clip_of))
        inputs = to_device(inputs, network.device)
        if precomputed:
            inputs = replace(inputs, precomputed_video=torch.cat([precomputed[n] for n in some_clips]))
        scores.append((score or downstream.match)(network, inputs).float())
    return torch.cat(scores)


def _precomputed(network: Network, downstream: Downstream, any_text: np.ndarray, seen: Sequence[Seen]) -> list[Tensor]:
    at_once, states = max(1, _VALUES_AT_ONCE // max(one.video.size for one in seen)), list[Tensor]()
    for first in range(0, len(seen), at_once):
        some = seen[first : first + at_once]
        inputs = to_device(downstream.matches([any_text] * len(some), some), network.device)
        states += downstream.precompute_video(network, inputs).split([len(one.video) for one in some])
    return states


def _with_features(network: Network, seen: Seen) -> Seen:
    return _with_video(seen, network.features(torch.tensor(seen.video, device=network.device)).cpu().numpy())


def _with_video(seen: Seen, video: np.ndarray) -> Seen:
    return replace(seen, clip=video if seen.clip is seen.video else replace(seen.clip, video=video))
