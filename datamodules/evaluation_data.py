"""Every clip of a set once, in stored order and without augmentation."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from datamodules.clip_readers import ClipReader
from datamodules.clips import distinct_clips
from datamodules.errors import BadSample
from datamodules.loading import load_in_order
from datamodules.shards.shardset import ShardSet
from datamodules.shards.writer import Problem

_RECORDS_PER_ITEM = 4


@dataclass(frozen=True)
class LabelledClip:
    record: int
    """The number of its record in the set."""
    video: np.ndarray
    captions: list[str]


def read_clips(
    shards: ShardSet, reader: ClipReader, records: Sequence[int], workers: int = 0
) -> Generator[LabelledClip | Problem, None, None]:
    """The clips of these records, and a Problem in place of each record that cannot be read."""
    with closing(load_in_order(_Clips(shards, reader, records), workers)) as items:
        for item in items:
            yield from item


@dataclass
class _Clips(Dataset[Any]):
    shards: ShardSet
    reader: ClipReader
    records: Sequence[int]

    def __len__(self) -> int:
        return -(-len(self.records) // _RECORDS_PER_ITEM)

    def __getitem__(self, item: int) -> list[LabelledClip | Problem]:
        numbers = self.records[item * _RECORDS_PER_ITEM : (item + 1) * _RECORDS_PER_ITEM]
        return [clip for number in numbers for clip in self._read(number)]

    def _read(self, number: int) -> Sequence[LabelledClip | Problem]:
        stored = self.shards[number]
        try:
            spans = distinct_clips(stored.record)
            if not spans:
                raise BadSample("it has no captions")
            videos = self.reader.read(stored, list(spans), None)
        except BadSample as error:
            return [Problem(stored.key, str(error))]
        return [LabelledClip(number, video, texts) for video, texts in zip(videos, spans.values(), strict=True)]
