"""Every clip of a set once, in stored order and without augmentation."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from datamodules.batches.clip_readers import ClipReader
from datamodules.batches.clips import distinct_clips
from datamodules.core.errors import BadSample
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.workers.heartbeat import suspected
from datamodules.workers.loading import DEADLINE_SECONDS, Item, load_in_order

T = TypeVar("T")

_RECORDS_PER_ITEM = 4
_RECORDS_IN_FLIGHT = 8  # Fewer than in training, as each holds all of its clips.


@dataclass(frozen=True)
class LabelledClip:
    record: int
    """The number of its record in the set."""
    video: np.ndarray
    captions: list[str]


def read_records(
    shards: ShardSet,
    read: Callable[[int, StoredRecord], Sequence[T]],
    records: Sequence[int],
    workers: int = 0,
    deadline: float = DEADLINE_SECONDS,
) -> Generator[T | Problem, None, None]:
    """All that `read` gives for each of these records and its number, or a Problem if it raises BadSample."""
    reading, in_flight = _Reading(shards, read, records), _RECORDS_IN_FLIGHT * shards.is_remote
    with closing(load_in_order(reading, workers, deadline=deadline, in_flight=in_flight)) as items:
        for item in items:
            yield from item


def read_clips(
    shards: ShardSet,
    reader: ClipReader,
    records: Sequence[int],
    workers: int = 0,
    deadline: float = DEADLINE_SECONDS,
    whole_videos: bool = False,
) -> Generator[LabelledClip | Problem, None, None]:
    """The captioned clips of these records. With `whole_videos`, each record is one clip without captions."""

    def read(number: int, stored: StoredRecord) -> list[LabelledClip]:
        spans = {(0.0, stored.record.duration): []} if whole_videos else distinct_clips(stored.record)
        if not spans:
            raise BadSample("it has no captions")
        videos = reader.read(stored, list(spans), None)
        return [LabelledClip(number, video, texts) for video, texts in zip(videos, spans.values(), strict=True)]

    return read_records(shards, read, records, workers, deadline)


@dataclass
class _Reading:
    shards: ShardSet
    read: Callable[[int, StoredRecord], Sequence[Any]]
    records: Sequence[int]

    def __len__(self) -> int:
        return -(-len(self.records) // _RECORDS_PER_ITEM)

    def __getitem__(self, item: int) -> Item:
        numbers = self.records[item * _RECORDS_PER_ITEM : (item + 1) * _RECORDS_PER_ITEM]
        parts = [partial(self._read, number) for number in numbers]
        return Item(parts, lambda records: [one for some in records for one in some])

    def _read(self, number: int) -> Sequence[Any]:
        stored = self.shards[number]
        try:
            with suspected(1 + number):
                return self.read(number, stored)
        except BadSample as error:
            return [Problem(stored.key, str(error))]
