"""A video's fingerprint: a short vector for each instant, which re-encoding and rescaling barely change.

The vector holds the picture's lowest frequencies. Its signs make a key, by which copies are found without
comparing every video with every other. Without pixels, it is a projection of the stored features.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cache

import numpy as np

from datamodules.batches.clip_readers import frame_times, row_count
from datamodules.core.errors import UserError
from datamodules.core.limits import require_duration
from datamodules.evaluation_data import read_records
from datamodules.media import open_video
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.corpus.curation.measurements import Arrays

_GREY_WAVES, _COLOUR_WAVES, _COLOUR_WEIGHT = 64, 8, 2.0
WIDTH, KEY_BITS = _GREY_WAVES + 2 * _COLOUR_WAVES, 36
NO_FINGERPRINT: Arrays = {"vectors": np.empty((0, WIDTH), np.int8), "keys": np.empty(0, np.int64)}

_RATE, _SIDE = 8.0, 32
_ROWS_AT_ONCE = 2048
_BLANK = 2.0
"""Grey levels. A frame that varies less has nothing to know it by."""
_NEARLY_ZERO = 0.01
_FEWEST_KEYS, _FRAMES_A_KEY = 24, 8
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
_BITS = 1 << np.arange(KEY_BITS, dtype=np.uint64)
_TURNS = np.array([[1, 0, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]], np.uint64)
"""Each column says which of the three weakest signs one more key turns."""
_SAMPLED_RECORDS = 512
_SAME_PICTURES, _OTHER_COLOURS, _SAME_MOTION, _STILL = 0.85, 0.08, 0.5, 0.004


@dataclass(frozen=True)
class Fingerprinter:
    extractor: Extractor | None = None
    """None for pixels."""
    centre: tuple[float, ...] = ()
    """The features' mean, without which all of them would point one way."""

    @classmethod
    def suiting(cls, source: ShardSet, others: list[ShardSet]) -> Fingerprinter | None:
        """What can compare the source's videos with each other and with those of the other sets."""
        if all(shards.video for shards in (source, *others)):
            return cls()
        for extractor in source.streams_of("features").values():
            if all(_stream_like(extractor, shards) for shards in others):
                return cls(extractor, _mean_row(source, extractor))
        if others:
            raise UserError(
                f"{source.location} and the test shards have neither video nor the same features to compare them by; "
                "extract the same features from each"
            )
        return None

    def measure(
        self, source: ShardSet, workers: int, deadline: float, shards: list[int]
    ) -> Generator[Arrays | Problem, None, None]:
        stream = self.extractor and _stream_like(self.extractor, source)
        centre, ends = np.array(self.centre, np.float32), np.cumsum(source.counts)

        def read(_: int, stored: StoredRecord) -> list[Arrays]:
            if self.extractor and stream:
                return [fingerprint(_of_features(stored, stream, self.extractor, centre))]
            return [fingerprint(_of_pixels(stored))]

        for shard in shards:
            numbers = range(ends[shard] - source.counts[shard], ends[shard])
            with closing(read_records(source, read, numbers, 0 if stream else workers, deadline)) as results:
                yield from results


def fingerprint(vectors: np.ndarray) -> Arrays:
    """From `(instants, WIDTH)`, with zeros for a blank frame."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    units = vectors / np.maximum(lengths, 1e-12)[:, None]
    # A symmetrical picture has frequencies that are zero but for noise, so the line between the signs lies beside zero.
    margins = units[lengths > 0, :KEY_BITS] - _NEARLY_ZERO
    keys = (margins > 0) @ _BITS
    # A still video has one key, which a copy may get wrong. So keys are added with their weakest signs turned.
    weakest = _BITS[np.abs(margins).argsort(1)[:, : _TURNS.shape[0]]]
    own, turned = (
        np.unique(some * _SCRAMBLE % np.uint64(2**KEY_BITS)) for some in (keys, keys[:, None] ^ weakest @ _TURNS)
    )
    # The smallest keys are a sample that depends on the content alone, so a trimmed copy draws the same ones.
    sample = np.union1d(own[: max(_FEWEST_KEYS, len(own) // _FRAMES_A_KEY)], turned[:_FEWEST_KEYS])
    return {"vectors": np.rint(units * 127).astype(np.int8), "keys": sample}


def are_copies(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether at least half of the shorter runs along the other, with the same pictures, colours and changes.

    The last test tells apart two videos from one fixed camera, whose pictures are mostly the same background.
    """
    long, short = sorted((first.astype(np.float32) / 127, second.astype(np.float32) / 127), key=len, reverse=True)
    size = len(long) + len(short)
    products = np.fft.irfft((np.fft.rfft(long, size, 0) * np.fft.rfft(short, size, 0).conj()).sum(1), size)
    # At each offset, the short one's first instant lies at that instant of the long one.
    offsets = np.arange(1 - len(short), len(long))
    starts, stops = np.maximum(offsets, 0), np.minimum(offsets + len(short), len(long))
    shown_long, shown_short = (np.concatenate([[0], one.any(1).cumsum()]) for one in (long, short))
    in_short = shown_short[stops - offsets] - shown_short[starts - offsets]
    shown = np.maximum(shown_long[stops] - shown_long[starts], in_short)
    likeness = np.where(2 * in_short >= max(1, shown_short[-1]), products[offsets] / np.maximum(shown, 1), 0)
    if likeness[best := likeness.argmax()] < _SAME_PICTURES:
        return False
    both = long[starts[best] : stops[best]], short[starts[best] - offsets[best] : stops[best] - offsets[best]]
    if np.square(both[0] - both[1])[:, _GREY_WAVES:].sum(1).mean() > _OTHER_COLOURS:
        return False
    one, other = (part - part.mean(0) for part in both)
    motions = float(np.square(one).sum()), float(np.square(other).sum())
    if max(motions) < _STILL * len(one):
        return bool(1 - likeness[best] < 4 * _STILL)
    return bool((one * other).sum() >= _SAME_MOTION * max(motions))


def _of_pixels(stored: StoredRecord) -> np.ndarray:
    require_duration(duration := stored.record.duration)
    times, parts = frame_times(np.arange(row_count(duration, _RATE)), _RATE, 1), []
    with open_video(stored.video_file()) as video:
        for first in range(0, len(times), _ROWS_AT_ONCE):
            parts.append(vectors_of(video.frames_at(times[first : first + _ROWS_AT_ONCE], _SIDE)))
    return np.concatenate(parts)


def vectors_of(frames: np.ndarray) -> np.ndarray:
    """The grey picture's waves, and then a few of its red and its blue less that grey."""
    pixels = frames.reshape(len(frames), _SIDE**2, 3).astype(np.float32)
    grey, waves = pixels.mean(2), _waves()
    planes = [(grey, waves), *((_COLOUR_WEIGHT * (pixels[..., n] - grey), waves[:_COLOUR_WAVES]) for n in (0, 2))]
    # Not `@`: a fork cannot use the threads of its parent's BLAS.
    vectors = np.concatenate([np.einsum("ij,kj->ik", plane, some) for plane, some in planes], 1)
    return vectors * (pixels.std(1).max(1) >= _BLANK)[:, None]


@cache
def _waves() -> np.ndarray:
    """The lowest cosines but the constant one. Each is weighted by its frequency, as pictures have less of the high."""
    cosines = np.cos(np.pi * np.outer(np.arange(_SIDE), np.arange(_SIDE) + 0.5) / _SIDE)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    lowest = sorted(np.ndindex(_SIDE, _SIDE), key=lambda wave: (wave[0] ** 2 + wave[1] ** 2, wave))[1 : _GREY_WAVES + 1]
    return np.array([np.hypot(y, x) * np.outer(cosines[y], cosines[x]).ravel() for y, x in lowest], np.float32)


def _of_features(stored: StoredRecord, stream: str, extractor: Extractor, centre: np.ndarray) -> np.ndarray:
    table = stored.rows(stream, extractor)
    return (table.read(0, len(table)) - centre) @ _projection(extractor.width)


@cache
def _projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, WIDTH), np.float32)


def _stream_like(extractor: Extractor, shards: ShardSet) -> str | None:
    streams = shards.streams_of("features").items()
    return next((name for name, other in streams if other.matches(extractor) and other.rate == extractor.rate), None)


def _mean_row(source: ShardSet, extractor: Extractor) -> tuple[float, ...]:
    def read(_: int, stored: StoredRecord) -> list[np.ndarray]:
        table = stored.rows(_stream_like(extractor, source) or "", extractor)
        return [table.read(len(table) // 2, len(table) // 2 + 1)[0].astype(np.float64)]

    rows = [row for row in read_records(source, read, source.spread(_SAMPLED_RECORDS)) if not isinstance(row, Problem)]
    return tuple(np.mean(rows or [np.zeros(extractor.width)], 0).tolist())
