"""Choosing a stretch of a record, and sharing its frames out among its subtitles."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.batches.clip_readers import RowGrid, Span
from datamodules.batches.clips import distinct_clips
from datamodules.core.errors import BadSample
from datamodules.core.record import Record

_ROUNDING_SECONDS = 1e-6


class Cue(NamedTuple):
    """A span of the clip, with every caption that the record has for exactly that span."""

    wordings: list[str]
    frames: np.ndarray
    """The clip's frames that it owns, in order. It may own none."""


def draw_cues(record: Record, grid: RowGrid, clip_seconds: float, rng: np.random.Generator) -> tuple[Span, list[Cue]]:
    """A clip and its cues, of which at least one owns frames.

    Untimed captions are the wordings of one cue over the whole video. Beside timed ones they are left out, as they
    could give away any query.
    """
    if not record.captions:
        raise BadSample("it has no captions")
    timed = tuple(caption for caption in record.captions if caption.start is not None)
    wordings = distinct_clips(replace(record, captions=timed or record.captions))
    spans, clip = np.array(list(wordings)), (0.0, record.duration)
    seconds = clip_seconds if grid.spread else min(clip_seconds, grid.max_rows / grid.rate)
    if timed and record.duration > seconds:
        # Around a caption, so that a long silence never fills the clip.
        start = spans[rng.integers(len(spans))].mean() - rng.random() * seconds
        start = float(np.clip(start, 0, record.duration - seconds))
        clip = start, start + seconds

    rows = grid.rows(clip, record.duration)
    frames = np.stack([rows, rows + 1], 1) / grid.rate
    owner, texts = owners(frames, spans), list(wordings.values())
    shown = np.flatnonzero((spans[:, 0] < frames[-1, 1]) & (spans[:, 1] > frames[0, 0]))
    cues = [Cue(texts[number], np.flatnonzero(owner == number)) for number in shown]
    return clip, cues if (owner >= 0).any() else [*cues, Cue([""], np.arange(len(rows)))]


def owners(frames: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """For each frame, the span of the highest temporal IoU, or -1 if none overlaps it. Both are `(n, 2)` seconds."""
    (frame_start, frame_end), (start, end) = frames.T[:, :, None], spans.T
    overlap = np.minimum(frame_end, end) - np.maximum(frame_start, start)
    union = np.maximum(frame_end, end) - np.minimum(frame_start, start)
    return np.where(overlap.max(1) > _ROUNDING_SECONDS, (overlap / union).argmax(1), -1)
