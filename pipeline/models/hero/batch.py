"""Records to HERO batches. All corruption and index arithmetic happens here, in loader workers.

Each task corrupts the clip in its own way, so each has its own view of the subtitles. They share the video.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clip_readers import FeatureReader, FrameReader, RowGrid
from datamodules.shards.stored import StoredRecord
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack, ranges
from pipeline.layers.transformer import Subset
from pipeline.models.common.base import Collator
from pipeline.models.hero.config import HEROData
from pipeline.models.hero.subtitles import Cue, draw_cues
from pipeline.objectives.corruption import mask_words, select_frames, shuffle_frames
from pipeline.objectives.targets import Targets

FRAME_OBJECTIVES = frozenset({"mfm_nce", "mfm_regression"})
MATCHING_OBJECTIVES = frozenset({"span", "hinge"})


class Subtitle(NamedTuple):
    ids: np.ndarray
    """A lead token, then the words. Nothing closes them."""
    frames: np.ndarray
    """The clip's frames that it owns."""


class MaskedWords(NamedTuple):
    subtitles: list[Subtitle]
    labels: list[np.ndarray]
    """For each token of each subtitle, its clean id, or -1 if it is not predicted."""


class MaskedFrames(NamedTuple):
    subtitles: list[Subtitle]
    selected: np.ndarray


class ShuffledFrames(NamedTuple):
    subtitles: list[Subtitle]
    selected: np.ndarray
    order: np.ndarray
    """For each slot, the frame now in it."""


class Queries(NamedTuple):
    subtitles: list[Subtitle]
    """Those that were sampled as queries keep only their lead token."""
    ids: list[np.ndarray]
    spans: list[tuple[int, int]]
    """Each query's start and end frame. A clip without words has no span, and a bare lead token as its query."""


@dataclass(frozen=True)
class Sample:
    video: np.ndarray
    words: MaskedWords | None = None
    frames: MaskedFrames | None = None
    order: ShuffledFrames | None = None
    queries: Queries | None = None


@dataclass(frozen=True)
class Subtitles:
    """The cross-modal encoder's input: one sequence of `[frames; lead token; words]` for each subtitle."""

    ids: Tensor
    word_positions: Tensor
    frame_rows: Tensor
    """The rows of the batch's video that the subtitles own, subtitle after subtitle."""
    frame_positions: Tensor
    """Counted within the subtitle."""
    joint: Joint
    kept: Subset
    """The states that the encoder returns."""

    @classmethod
    def of(
        cls, clips: Sequence[Sequence[Subtitle]], frames: Packing, words: Sequence[np.ndarray] | None = None
    ) -> Subtitles:
        """It keeps the frames' states or, given a bool array for each subtitle, those of some words."""
        subtitles = [subtitle for clip in clips for subtitle in clip]
        ids, text = pack([subtitle.ids for subtitle in subtitles])
        counts = np.array([len(subtitle.frames) for subtitle in subtitles])
        clip_starts = np.repeat(frames.offsets.numpy()[:-1], [len(clip) for clip in clips])
        frame_rows = np.concatenate([subtitle.frames for subtitle in subtitles]) + np.repeat(clip_starts, counts)
        positions = ranges(np.zeros_like(counts), counts)
        joint = Joint.of(counts, text.lengths)
        if words is None:
            rows, kept = joint.part_rows[0], Packing.of(counts)
        else:
            rows = joint.part_rows[1][torch.from_numpy(np.concatenate(words))]
            kept = Packing.of([flags.sum() for flags in words])
        subset = Subset(rows, AttentionMask.full(kept, joint.mask.keys))
        return cls(ids, text.position, torch.from_numpy(frame_rows), torch.from_numpy(positions), joint, subset)


@dataclass(frozen=True)
class WordView:
    subtitles: Subtitles
    targets: Targets


@dataclass(frozen=True)
class FrameView:
    subtitles: Subtitles
    hidden: Tensor
    """bool `(frames, 1)`."""
    frame_group: Tensor
    targets: Targets


@dataclass(frozen=True)
class OrderView:
    subtitles: Subtitles
    rows: Tensor
    """The row of the fused frames that each slot takes."""
    targets: Targets


@dataclass(frozen=True)
class MatchingView:
    subtitles: Subtitles
    query_ids: Tensor
    query_mask: AttentionMask
    query_rows: Tensor
    """`(clips, queries)`. A clip with too few queries repeats its last, which is encoded once."""
    has_queries: Tensor
    """fp32 `(clips,)`: 1, or 0 for a clip without words."""
    frame_rows: Tensor
    """`(clips, most frames)`, from `filled_rows`."""
    starts: Targets
    """Its rows count through `query_rows`, as do those of `ends`."""
    ends: Targets


@dataclass(frozen=True)
class HEROBatch:
    video: Tensor
    """fp16 `(frames, features)`, or uint8 `(frames, window, size, size, 3)` for a backbone."""
    timeline: AttentionMask
    words: WordView | None
    frames: FrameView | None
    order: OrderView | None
    matching: MatchingView | None


@dataclass(frozen=True)
class HEROCollator(Collator):
    data: HEROData

    @property
    def grid(self) -> RowGrid:
        assert isinstance(self.reader, FeatureReader | FrameReader)
        return self.reader.grid

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        span, cues = draw_cues(stored.record, self.grid, self.data.clip_seconds, rng)
        (video,) = self.reader.read(stored, [span], rng)
        return self.corrupt(video, cues, rng)

    def corrupt(self, video: np.ndarray, cues: list[Cue], rng: np.random.Generator) -> Sample:
        wanted, frames = set(self.objectives), len(video)
        # A subtitle reaches the timeline only through its frames, so one that has none serves `mlm` alone.
        owning = [cue for cue in cues if len(cue.frames)]
        return Sample(
            video,
            self._mask_words(cues, rng) if "mlm" in wanted else None,
            self._mask_frames(owning, frames, rng) if wanted & FRAME_OBJECTIVES else None,
            self._shuffle_frames(owning, frames, rng) if "fom" in wanted else None,
            self._draw_queries(owning, frames, rng) if wanted & MATCHING_OBJECTIVES else None,
        )

    def collate(self, groups: list[list[Sample]]) -> HEROBatch:
        return collate(groups, self.data.queries, self.grid.max_rows)

    def _mask_words(self, cues: list[Cue], rng: np.random.Generator) -> MaskedWords:
        masked = MaskedWords([], [])
        for cue in cues:
            clean = self._sentence(cue, rng)
            ids, selected = mask_words(clean, self.data.word_mask_rate, self.tokenizer, rng)
            if len(clean) > 2 and not selected.any():
                ids[1], selected[1] = self.tokenizer.mask_id, True
            masked.subtitles.append(Subtitle(ids[:-1], cue.frames))
            masked.labels.append(np.where(selected, clean, -1)[:-1])
        return masked

    def _mask_frames(self, cues: list[Cue], frames: int, rng: np.random.Generator) -> MaskedFrames:
        selected = select_frames(frames, self.data.frame_mask_rate, rng, at_least_one=True)
        return MaskedFrames([self._subtitle(cue, rng) for cue in cues], selected)

    def _shuffle_frames(self, cues: list[Cue], frames: int, rng: np.random.Generator) -> ShuffledFrames:
        selected = select_frames(frames, self.data.frame_shuffle_rate, rng)
        order = shuffle_frames(selected, rng)
        if len(cues) == 1:
            # A frame's position within a clip's only subtitle would be the answer, so it gets them already shuffled.
            cues = [cues[0]._replace(frames=order[np.isin(order, cues[0].frames)])]
        return ShuffledFrames([self._subtitle(cue, rng) for cue in cues], selected, order)

    def _draw_queries(self, cues: list[Cue], frames: int, rng: np.random.Generator) -> Queries:
        candidates = [(text, cue) for cue in cues for text in cue.wordings if text.strip()]
        sampled = [candidates[number] for number in np.sort(rng.permutation(len(candidates))[: self.data.queries])]
        # With a query go the other wordings of its span, and any subtitle that repeats one of them.
        deleted = {text for _, cue in sampled for text in cue.wordings if text.strip()}
        subtitles = [
            self._subtitle(cue if deleted.isdisjoint(cue.wordings) else cue._replace(wordings=[""]), rng)
            for cue in cues
        ]
        texts = [text for text, _ in sampled] or [""]
        spans = [(cue.frames[0], min(max(cue.frames[0] + 1, cue.frames[-1]), frames - 1)) for _, cue in sampled]
        return Queries(subtitles, [self.tokenizer.sentence(text, self.data.max_tokens)[:-1] for text in texts], spans)

    def _subtitle(self, cue: Cue, rng: np.random.Generator) -> Subtitle:
        """Outside `mlm`, the separator leads the words."""
        return Subtitle(np.concatenate([[self.tokenizer.sep_id], self._sentence(cue, rng)[1:-1]]), cue.frames)

    def _sentence(self, cue: Cue, rng: np.random.Generator) -> np.ndarray:
        return self.tokenizer.sentence(cue.wordings[rng.integers(len(cue.wordings))], self.data.max_tokens)


def collate(groups: list[list[Sample]], queries_each: int, most_frames: int) -> HEROBatch:
    samples, count = [sample for group in groups for sample in group], len(groups)
    video, timeline = pack([sample.video for sample in samples])
    words, frames = [s.words for s in samples if s.words], [s.frames for s in samples if s.frames]
    orders, queries = [s.order for s in samples if s.order], [s.queries for s in samples if s.queries]
    return HEROBatch(
        video,
        AttentionMask.full(timeline),
        _word_view(words, timeline, count) if words else None,
        _frame_view(frames, timeline, count) if frames else None,
        _order_view(orders, timeline, count) if orders else None,
        _matching_view(queries, timeline, count, queries_each, most_frames) if queries else None,
    )


def filled_rows(items: Packing, slots: int) -> Tensor:
    """`(sequences, slots)`: each sequence's rows, and then its last again. A maximum over them needs no mask."""
    return torch.minimum(items.offsets[:-1, None] + torch.arange(slots), items.offsets[1:, None] - 1)


def _word_view(clips: list[MaskedWords], timeline: Packing, groups: int) -> WordView:
    # The lead token's state is kept too, because every sequence must keep one.
    kept = [[(labels >= 0) | (np.arange(len(labels)) == 0) for labels in clip.labels] for clip in clips]
    labels = [np.concatenate(c.labels)[np.concatenate(flags)] for c, flags in zip(clips, kept, strict=True)]
    subtitles = Subtitles.of([clip.subtitles for clip in clips], timeline, [flags for clip in kept for flags in clip])
    return WordView(subtitles, Targets.at([clip >= 0 for clip in labels], labels, groups))


def _frame_view(clips: list[MaskedFrames], timeline: Packing, groups: int) -> FrameView:
    selected = [clip.selected for clip in clips]
    return FrameView(
        Subtitles.of([clip.subtitles for clip in clips], timeline),
        torch.from_numpy(np.concatenate(selected)[:, None]),
        timeline.sequence // (len(clips) // groups),
        Targets.at(selected, None, groups),
    )


def _order_view(clips: list[ShuffledFrames], timeline: Packing, groups: int) -> OrderView:
    orders = [clip.order for clip in clips]
    return OrderView(
        Subtitles.of([clip.subtitles for clip in clips], timeline),
        torch.from_numpy(np.concatenate(orders)) + timeline.offsets[timeline.sequence],
        Targets.at([clip.selected for clip in clips], orders, groups),
    )


def _matching_view(clips: list[Queries], timeline: Packing, groups: int, each: int, most_frames: int) -> MatchingView:
    ids, tokens = pack([query for clip in clips for query in clip.ids])
    spans = [clip.spans[min(n, len(clip.spans) - 1)] if clip.spans else None for clip in clips for n in range(each)]
    starts, ends = (Targets.for_samples([span[side] if span else None for span in spans], groups) for side in (0, 1))
    return MatchingView(
        Subtitles.of([clip.subtitles for clip in clips], timeline),
        ids,
        AttentionMask.full(tokens),
        filled_rows(Packing.of([len(clip.ids) for clip in clips]), each),
        torch.tensor([bool(clip.spans) for clip in clips], dtype=torch.float32),
        filled_rows(timeline, most_frames),
        starts,
        ends,
    )
