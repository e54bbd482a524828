"""Which record sits at each position of a run: a pure function of the seed and the shards' record counts.

An epoch lays the shards end to end in a shuffled order and cuts that line into equal *lanes*. Offset q of the epoch
is the next record of lane q mod lanes, and a lane shuffles within windows of a few shards. A reader that keeps to
some lanes therefore touches only their shards, and only a window of those at a time.
"""

from __future__ import annotations

from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

# Changing either constant, or the hash, changes the order of every run that is being continued.
MAX_LANES = 64
WINDOW_SHARDS = 4


class Place(NamedTuple):
    lane: int
    shard: int
    record: int


class Order(Protocol):
    def lane_of(self, positions: np.ndarray) -> np.ndarray:
        """Numbers that are close for positions that read the same shards."""

    def locate(self, position: int) -> Place: ...

    def substitute(self, position: int, attempt: int) -> Place: ...

    def upcoming(self, position: int) -> Place: ...


class RecordOrder:
    def __init__(self, counts: np.ndarray, seed: int) -> None:
        self._counts = np.asarray(counts, dtype=np.int64)
        self._seed = seed
        self.records = int(self._counts.sum())
        filled_shards = int(np.count_nonzero(self._counts))
        self.lanes = max(1, min(MAX_LANES, filled_shards // WINDOW_SHARDS))
        self._windows_per_lane = max(1, filled_shards // (WINDOW_SHARDS * self.lanes))
        self._line = lru_cache(maxsize=4)(self._lay_out_line)
        self._window_order = lru_cache(maxsize=2 * MAX_LANES)(_permutation)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, int]]:
        return RecordOrder, (self._counts, self._seed)

    def lane_of(self, positions: np.ndarray) -> np.ndarray:
        return positions % self.records % self.lanes

    def locate(self, position: int) -> Place:
        epoch, offset = divmod(position, self.records)
        turn, lane = divmod(offset, self.lanes)
        lane_start, lane_length = _even_part(self.records, self.lanes, lane)
        windows = min(self._windows_per_lane, lane_length)
        window = _part_holding(lane_length, windows, turn)
        window_start, window_length = _even_part(lane_length, windows, window)
        shuffled = self._window_order(window_length, self._seed, epoch, lane, window).item(turn - window_start)

        along_line = lane_start + window_start + shuffled
        shards, starts = self._line(epoch)
        slot = bisect_right(starts, along_line) - 1
        return Place(lane, shards[slot], along_line - starts[slot])

    def substitute(self, position: int, attempt: int) -> Place:
        """The record to try when the one at `position` is bad: first from its shard, which is at hand, then any."""
        draw = int(_hash(self._seed, position, attempt, -1)[0])
        if attempt > 3:
            return self.locate(draw % self.records)
        place = self.locate(position)
        return place._replace(record=draw % int(self._counts[place.shard]))

    def upcoming(self, position: int) -> Place:
        """What the same lane reads about one shard's length later."""
        return self.locate(position + self.lanes * (self.records // len(self._counts)))

    def _lay_out_line(self, epoch: int) -> tuple[memoryview, memoryview]:
        """Views, whose items are Python's own integers."""
        shards = _permutation(len(self._counts), self._seed, epoch)
        counts = self._counts[shards]
        return shards.data, (np.cumsum(counts) - counts).data


def _even_part(total: int, parts: int, part: int) -> tuple[int, int]:
    """Start and length of one of `parts` pieces of `total`, the first ones longer by one."""
    length, longer = divmod(total, parts)
    return part * length + min(part, longer), length + (part < longer)


def _part_holding(total: int, parts: int, item: int) -> int:
    length, longer = divmod(total, parts)
    return item // (length + 1) if item < longer * (length + 1) else (item - longer) // length


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 output function. NumPy's own shuffles may change between its releases; this cannot."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _hash(*keys: int) -> np.ndarray:
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = _mix(state ^ np.uint64(key % 2**64))
    return state


def _permutation(length: int, *keys: int) -> np.ndarray:
    return np.argsort(_mix(_hash(*keys) + np.arange(length, dtype=np.uint64))).astype(np.int32)
