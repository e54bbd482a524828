"""Plain pairs of text and clip: what evaluation and added objectives give to any model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.workers.loading import to_device
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack

PAIRS_AT_ONCE = 512


@dataclass(frozen=True)
class Pairs:
    """Texts as `[CLS] words [SEP]`, clips, and which of them are paired. Each is embedded once for all its pairs."""

    ids: Tensor
    text: AttentionMask
    frames: AttentionMask
    hidden: Tensor
    """bool `(frames, 1)`: frames to hide from the model."""
    joint: Joint
    """Its parts are the words, then the frames."""
    text_of: Tensor
    """`(pairs,)`: each pair's text, and in `clip_of` its clip."""
    clip_of: Tensor

    @classmethod
    def of(
        cls,
        texts: Sequence[np.ndarray],
        frame_counts: Sequence[int],
        members: tuple[np.ndarray, np.ndarray] | None = None,
        hidden: np.ndarray | None = None,
    ) -> Pairs:
        """Text i goes with clip i, unless `members` gives the text and the clip of each pair."""
        (ids, text), frames = pack(texts), Packing.of(frame_counts)
        members = members or (np.arange(len(texts)), np.arange(len(texts)))
        hidden = np.zeros(frames.tokens, dtype=bool) if hidden is None else hidden
        joint = Joint.of(text.lengths, frames.lengths, members=members)
        text_of, clip_of = (torch.tensor(side) for side in members)
        return cls(
            ids,
            AttentionMask.full(text),
            AttentionMask.full(frames),
            torch.from_numpy(hidden[:, None]),
            joint,
            text_of,
            clip_of,
        )


class PairStates(NamedTuple):
    """Flat states, pair after pair."""

    words: Tensor
    frames: Tensor | None
    """None from a model that has no state for each frame."""
    summary: Tensor
    """`(pairs, width)`: the state from which the model would classify the pair."""

    @classmethod
    def of(cls, states: Tensor, joint: Joint) -> PairStates:
        """From an encoder's output for `Pairs.joint`. The summary is the first state."""
        words, frames = joint.split(states)
        return cls(words, frames, states.index_select(0, joint.firsts.rows))


@runtime_checkable
class JointEncoder(Protocol):
    """Encodes text and video together. Such a model can take the objectives of `pipeline.models.common.added`."""

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        """`features` is what `Network.features` gives for the clips' rows."""

    def pair_flops(self, pairs: Pairs) -> int:
        """Of that forward pass."""

    def encoder_parts(self) -> list[nn.Module]:
        """The modules that it uses."""

    def word_table(self) -> Tensor: ...


@runtime_checkable
class ClipEncoder(Protocol):
    """Not a JointEncoder, but it has a state for a clip alone, and so can take the `category` objective."""

    def clip_states(self, video: Tensor, mask: AttentionMask) -> Tensor:
        """`(clips, width)`."""

    def clip_flops(self, video: Tensor) -> int:
        """Of that forward pass and its backward pass."""

    def encoder_parts(self) -> list[nn.Module]:
        """The modules that it uses."""


@runtime_checkable
class DualEncoder(Protocol):
    """Embeds each side alone as `(sequences, width)`. The dot product of two embeddings scores the pair."""

    def embed_text(self, ids: Tensor, mask: AttentionMask) -> Tensor: ...

    def embed_video(self, video: Tensor, mask: AttentionMask) -> Tensor: ...


@runtime_checkable
class PairRanker(Protocol):
    """Scores a text only together with a clip. `RanksByMatch` derives this from a Downstream."""

    def score_pairs(self, texts: Sequence[np.ndarray], clips: Sequence[Any]) -> Tensor:
        """`(texts, clips)`, higher for a better match, from `[CLS] words [SEP]` ids and what its reader gives."""


def score_in_chunks(
    texts: Sequence[np.ndarray], frame_counts: Sequence[int], device: torch.device, score: Callable[[Pairs], Tensor]
) -> Tensor:
    """For a `score_pairs` of your own. `score` gets every clip with a few texts at a time, and gives `(pairs,)`."""
    clips = len(frame_counts)
    chunk, scores = max(1, PAIRS_AT_ONCE // clips), []
    for first in range(0, len(texts), chunk):
        some = texts[first : first + chunk]
        members = np.repeat(np.arange(len(some)), clips), np.tile(np.arange(clips), len(some))
        scores.append(score(to_device(Pairs.of(some, frame_counts, members), device)).float().view(-1, clips))
    return torch.cat(scores)
