"""Reading the spans that a task asks for, with the time of each row and the speech that the model may read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.batches.clip_readers import RowGrid, Span, row_count
from datamodules.batches.clips import without_captions
from datamodules.shards.stored import StoredRecord
from pipeline.config.sections import VideoConfig
from pipeline.models.common.downstream import Seen

_INSIDE = 1e-3
"""Of a row. A span that ended exactly on a row's edge would take in the next row."""


@dataclass(frozen=True)
class Viewer:
    reader: Any
    video: VideoConfig
    subtitles: bool

    @property
    def rate(self) -> float:
        """Rows a second, which stored features may have fewer of than the recipe asks."""
        return self._grid.rate if self._grid else self.video.rate

    def see(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[Seen]:
        record, seen = stored.record, []
        for span, clip in zip(spans, self.reader.read(stored, spans, rng), strict=True):
            if grid := self._grid:
                times = (grid.rows(span, record.duration)[:, None] + np.array([0, 1])) / grid.rate
            else:
                edges = np.linspace(*span, len(clip) + 1)
                times = np.stack([edges[:-1], edges[1:]], 1)
            lines = record.subtitles if self.subtitles else ()
            heard = [
                line for line in lines if line.start is None or (line.start < span[1] and span[0] < (line.end or 0))
            ]
            seen.append(Seen(clip, times, tuple(without_captions(heard, record)) if heard else ()))
        return seen

    def span_of_rows(self, first: int, stop: int) -> Span:
        return (first + _INSIDE) / self.rate, (stop - _INSIDE) / self.rate

    def windows(self, duration: float) -> list[Span]:
        """The fewest spans, of nearly one length, that show every row of a video once."""
        rows = row_count(duration, self.rate)
        count = -(-rows // self.video.max_frames)
        return [self.span_of_rows(rows * n // count, rows * (n + 1) // count) for n in range(count)]

    @property
    def _grid(self) -> RowGrid | None:
        """None for a reader that spreads its rows evenly over each span."""
        return getattr(getattr(self.reader, "video", self.reader), "grid", None)
