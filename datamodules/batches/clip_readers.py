"""Reading the video side of clips, as stored features or as frames for a backbone, or their sound.

All readers use one grid: row i stands for the seconds from i / rate to (i + 1) / rate. `extract` stores that grid,
so a backbone run on the fly sees the very frames that the stored rows were made from.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from datamodules.core.errors import BadSample
from datamodules.core.framing import Framing
from datamodules.media import DEFAULT_DECODER, open_video, read_audio
from datamodules.shards.stored import FeatureRows, StoredRecord

Span = tuple[float, float]
Rows = range | np.ndarray


@dataclass(frozen=True)
class RowGrid:
    rate: float
    max_rows: int
    spread: bool = False
    """Whether a clip of over `max_rows` rows is sampled evenly. Otherwise it keeps its first rows."""

    def rows(self, span: Span, duration: float) -> np.ndarray:
        """The rows that a span touches: always at least one."""
        (rows,) = self.rows_of([span], duration)
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    def rows_of(self, spans: Sequence[Span], duration: float) -> list[Rows]:
        """The same for each of a video's spans, but a range wherever no row is passed over."""
        rate, most, last_row = self.rate, self.max_rows, row_count(duration, self.rate) - 1
        clips: list[Rows] = []
        for start, end in spans:
            first, last = int(start * rate), int(end * rate)
            if first > last_row or last > last_row:
                first, last = min(first, last_row), min(last, last_row)
            count = last - first + 1 if last > first else 1
            if count <= most:
                clips.append(range(first, first + count))
            elif self.spread:
                clips.append(first + ((np.arange(most) + 0.5) * count / most).astype(np.int64))
            else:
                clips.append(range(first, first + most))
        return clips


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
        return [rows if rows.flags.owndata else rows.copy() for rows in self.views(stored, spans)]

    def views(self, stored: StoredRecord, spans: Sequence[Span]) -> list[np.ndarray]:
        """The same arrays, but they may be read-only and share their memory."""
        clips = self.grid.rows_of(spans, stored.outline.duration)
        own = self._read(stored, clips, self.stream, self.stream_rate)
        if not self.beside:
            return own
        others = [self._read(stored, clips, name, rate) for name, rate in self.beside]
        return [np.concatenate(sides, axis=1) for sides in zip(own, *others, strict=True)]

    def _read(self, stored: StoredRecord, clips: list[Rows], stream: str, rate: float) -> list[np.ndarray]:
        if rate != self.grid.rate:
            clips = [(frame_times(np.asarray(rows), self.grid.rate, 1) * rate).astype(int) for rows in clips]
        return _rows_at(clips, stored.features(stream))


def read_views(
    reader: ClipReader, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None
) -> list[np.ndarray]:
    """`reader.read` for a caller that only copies the arrays into a batch."""
    return reader.views(stored, spans) if type(reader) is FeatureReader else reader.read(stored, spans, rng)


def _rows_at(clips: list[Rows], features: FeatureRows) -> list[np.ndarray]:
    """Clips that overlap or touch, as those of a bag do, share one read."""
    count = len(features)
    clips = [rows if rows[-1] < count else np.minimum(rows, count - 1) for rows in clips]
    firsts: list[int] = []
    stops: list[int] = []
    for first, stop in sorted([(int(rows[0]), int(rows[-1]) + 1) for rows in clips]):
        if not stops or first > stops[-1]:
            firsts.append(first)
            stops.append(stop)
        elif stop > stops[-1]:
            stops[-1] = stop
    blocks, found = list(map(features.read, firsts, stops)), []
    for rows in clips:
        number = bisect_right(stops, rows[0])
        block, first = blocks[number], firsts[number]
        found.append(block[rows.start - first : rows.stop - first] if isinstance(rows, range) else block[rows - first])
    return found


@dataclass(frozen=True)
class FrameReader:
    """Gives uint8 `(rows, window, size, size, 3)`."""

    grid: RowGrid
    size: int
    window: int
    random_crop: bool = False
    decoder: str = DEFAULT_DECODER
    ends_in_black: bool = False
    """Whether black follows a video's end, in place of its last frame. A picture has no end."""
    framing: Framing | None = None

    def read(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[np.ndarray]:
        rows = [self.grid.rows(span, stored.checked_outline.duration) for span in spans]
        # The clips of a bag overlap, so each frame is decoded once for all of them.
        wanted = np.unique(np.concatenate(rows))
        crop = (rng.random(), rng.random()) if self.random_crop and rng else (0.5, 0.5)
        frames = self.read_rows(stored, wanted, crop)
        return [frames[wanted.searchsorted(clip)] for clip in rows]

    def read_rows(self, stored: StoredRecord, rows: np.ndarray, crop: tuple[float, float] = (0.5, 0.5)) -> np.ndarray:
        times = frame_times(rows, self.grid.rate, self.window)
        with open_video(stored.video_file(), self.decoder) as video:
            if self.framing:
                frames = video.framed_at(times, self.size, self.framing, crop)
            else:
                frames = video.frames_at(times, self.size, crop)
            if self.ends_in_black and round(video.info.duration * video.info.fps) > 1:
                frames[times >= video.info.duration] = 0
        return frames.reshape(len(rows), self.window, self.size, self.size, 3)


@dataclass(frozen=True)
class SoundReader:
    """Gives mono fp32 `(rows, samples)`."""

    grid: RowGrid
    sample_rate: int

    def read(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[np.ndarray]:
        return [self._read(stored, self.grid.rows(span, stored.checked_outline.duration)) for span in spans]

    def _read(self, stored: StoredRecord, rows: np.ndarray) -> np.ndarray:
        samples, count = round(self.sample_rate / self.grid.rate), int(rows[-1] - rows[0]) + 1
        start = float(rows[0] / self.grid.rate)
        waveform = read_audio(stored.video_file(), start, start + count * samples / self.sample_rate, self.sample_rate)
        if waveform is None:
            raise BadSample("it has no sound")
        return waveform.reshape(count, samples)[rows - rows[0]]
