"""Reading the video side of clips, as stored features or as frames for a backbone, or their sound.

All readers use one grid: row i stands for the seconds from i / rate to (i + 1) / rate. `extract` stores that grid,
so a backbone run on the fly sees the very frames that the stored rows were made from.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from datamodules.errors import BadSample
from datamodules.media import DEFAULT_DECODER, open_video, read_audio
from datamodules.shards.stored import FeatureRows, StoredRecord

Span = tuple[float, float]


@dataclass(frozen=True)
class RowGrid:
    rate: float
    max_rows: int
    spread: bool = False
    """Whether a clip of over `max_rows` rows is sampled evenly. Otherwise it keeps its first rows."""

    def rows(self, span: Span, duration: float) -> np.ndarray:
        """The rows that a span touches: always at least one."""
        last_row = row_count(duration, self.rate) - 1
        first = min(int(span[0] * self.rate), last_row)
        count = max(first, min(int(span[1] * self.rate), last_row)) - first + 1
        if self.spread and count > self.max_rows:
            return first + ((np.arange(self.max_rows) + 0.5) * count / self.max_rows).astype(np.int64)
        return np.arange(first, first + min(count, self.max_rows))


def row_count(duration: float, rate: float) -> int:
    return max(1, int(duration * rate + 0.5))


def frame_times(rows: np.ndarray, rate: float, window: int) -> np.ndarray:
    """`(rows * window,)` times, spread evenly inside each row."""
    return ((rows[:, None] + (np.arange(window) + 0.5) / window) / rate).ravel()


class ClipReader(Protocol):
    def read(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[np.ndarray]:
        """An array for each span, with one entry a row. Without `rng` nothing is augmented."""


@dataclass(frozen=True)
class FeatureReader:
    """Gives fp16 `(rows, width)`."""

    grid: RowGrid
    stream: str
    stream_rate: float
    beside: tuple[tuple[str, float], ...] = ()
    """More streams, each with its rate, whose features follow this one's in every row."""

    def read(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[np.ndarray]:
        clips, parts = [self.grid.rows(span, stored.outline.duration) for span in spans], []
        for name, rate in ((self.stream, self.stream_rate), *self.beside):
            own = (
                clips
                if rate == self.grid.rate
                else [(frame_times(r, self.grid.rate, 1) * rate).astype(int) for r in clips]
            )
            parts.append(_rows_at(own, stored.features(name)))
        return [np.concatenate(sides, axis=1) for sides in zip(*parts, strict=True)] if self.beside else parts[0]


def _rows_at(clips: list[np.ndarray], features: FeatureRows) -> list[np.ndarray]:
    """Clips that overlap or touch, as those of a bag do, share one read."""
    rows = [some if some.item(-1) < len(features) else np.minimum(some, len(features) - 1) for some in clips]
    stretches: list[list[int]] = []
    for first, last in sorted((some.item(0), some.item(-1)) for some in rows):
        if stretches and first <= stretches[-1][1]:
            stretches[-1][1] = max(stretches[-1][1], last + 1)
        else:
            stretches.append([first, last + 1])
    read = [(first, stop, features.read(first, stop)) for first, stop in stretches]
    return [next(block.take(some - first, 0) for first, stop, block in read if some.item(0) < stop) for some in rows]


@dataclass(frozen=True)
class FrameReader:
    """Gives uint8 `(rows, window, size, size, 3)`."""

    grid: RowGrid
    size: int
    window: int
    random_crop: bool = False
    decoder: str = DEFAULT_DECODER

    def read(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[np.ndarray]:
        rows = [self.grid.rows(span, stored.record.duration) for span in spans]
        # The clips of a bag overlap, so each frame is decoded once for all of them.
        wanted = np.unique(np.concatenate(rows))
        crop = (rng.random(), rng.random()) if self.random_crop and rng else (0.5, 0.5)
        frames = self.read_rows(stored, wanted, crop)
        return [frames[wanted.searchsorted(clip)] for clip in rows]

    def read_rows(self, stored: StoredRecord, rows: np.ndarray, crop: tuple[float, float] = (0.5, 0.5)) -> np.ndarray:
        with open_video(stored.video_file(), self.decoder) as video:
            frames = video.frames_at(frame_times(rows, self.grid.rate, self.window), self.size, crop)
        return frames.reshape(len(rows), self.window, self.size, self.size, 3)


@dataclass(frozen=True)
class SoundReader:
    """Gives mono fp32 `(rows, samples)`."""

    grid: RowGrid
    sample_rate: int

    def read(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[np.ndarray]:
        return [self._read(stored, self.grid.rows(span, stored.record.duration)) for span in spans]

    def _read(self, stored: StoredRecord, rows: np.ndarray) -> np.ndarray:
        samples, count = round(self.sample_rate / self.grid.rate), int(rows[-1] - rows[0]) + 1
        start = float(rows[0] / self.grid.rate)
        waveform = read_audio(stored.video_file(), start, start + count * samples / self.sample_rate, self.sample_rate)
        if waveform is None:
            raise BadSample("it has no sound")
        return waveform.reshape(count, samples)[rows - rows[0]]
