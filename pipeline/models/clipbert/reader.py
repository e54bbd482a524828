"""Sparse sampling: a few short clips of whole frames from each span, and nothing else decoded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.batches.clip_readers import Span, row_count
from datamodules.media import open_video
from datamodules.shards.stored import StoredRecord
from pipeline.config.sections import VideoConfig


@dataclass(frozen=True)
class SparseReader:
    """Gives uint8 `(clips, window, size, size, 3)`, letterboxed. A clip lasts `1 / rate` seconds, or its whole span."""

    config: VideoConfig

    def read(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[np.ndarray]:
        """Evenly spaced clips: as many as fit in each span, up to `max_frames`.

        With `rng`, each moves at random within the gaps between them.
        """
        counts = [min(row_count(end - start, self.config.rate), self.config.max_frames) for start, end in spans]
        places = [np.linspace(0, 1, count) if count > 1 else np.array([0.5]) for count in counts]
        if rng is not None:
            places = [self._jittered(place, span, rng) for span, place in zip(spans, places, strict=True)]
        times = np.concatenate([self._times(span, place) for span, place in zip(spans, places, strict=True)])
        return np.split(self._frames(stored, times), np.cumsum(counts)[:-1])

    def draw(self, stored: StoredRecord, span: Span, clips: int, rng: np.random.Generator) -> np.ndarray:
        """Clips at random places in the span."""
        return self._frames(stored, self._times(span, rng.random(clips)))

    def _jittered(self, places: np.ndarray, span: Span, rng: np.random.Generator) -> np.ndarray:
        room = (span[1] - span[0]) * self.config.rate
        gap = (room / len(places) - 1) / (room - 1) if room > len(places) else 0
        return np.clip(places + gap * rng.uniform(-0.5, 0.5, len(places)), 0, 1)

    def _times(self, span: Span, places: np.ndarray) -> np.ndarray:
        """`(clips, window)` seconds. Place 0 puts a clip at the span's start and 1 at its end."""
        (start, end), window = span, self.config.window
        seconds = min(1 / self.config.rate, end - start)
        return start + places[:, None] * (end - start - seconds) + (np.arange(window) + 0.5) * seconds / window

    def _frames(self, stored: StoredRecord, times: np.ndarray) -> np.ndarray:
        with open_video(stored.video_file(), self.config.decoder) as video:
            frames = video.letterboxed_at(times.ravel(), self.config.size)
        return frames.reshape(*times.shape, *frames.shape[1:])
