"""Every clip of a set once, in stored order and without augmentation."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from datamodules.clip_readers import ClipReader
from datamodules.clips import distinct_clips
from datamodules.errors import BadSample
from datamodules.heartbeat import suspected
from datamodules.loading import DEADLINE_SECONDS, Item, load_in_order
from datamodules.shards.shardset import ShardSet
from datamodules.shards.writer import Problem

_RECORDS_PER_ITEM = 4
_RECORDS_IN_FLIGHT = 8  # Fewer than in training, as each holds all of its clips.


@dataclass(frozen=True)
class LabelledClip:
    record: int
    """The number of its record in the set."""
    video: np.ndarray
    captions: list[str]


def read_clips(
    shards: ShardSet,
    reader: ClipReader,
    records: Sequence[int],
    workers: int = 0,
    deadline: float = DEADLINE_SECONDS,
    whole_videos: bool = False,
) -> Generator[LabelledClip | Problem, None, None]:
    """The clips of these records, and a Problem in place of each record that cannot be read.

    With `whole_videos`, each record is one clip without captions.
    """
    clips, in_flight = _Clips(shards, reader, records, whole_videos), _RECORDS_IN_FLIGHT * shards.is_remote
    with closing(load_in_order(clips, workers, deadline=deadline, in_flight=in_flight)) as items:
        for item in items:
            yield from item


@dataclass
class _Clips:
    shards: ShardSet
    reader: ClipReader
    records: Sequence[int]
    whole_videos: bool

    def __len__(self) -> int:
        return -(-len(self.records) // _RECORDS_PER_ITEM)

    def __getitem__(self, item: int) -> Item:
        numbers = self.records[item * _RECORDS_PER_ITEM : (item + 1) * _RECORDS_PER_ITEM]
        parts = [partial(self._read, number) for number in numbers]
        return Item(parts, lambda records: [clip for clips in records for clip in clips])

    def _read(self, number: int) -> Sequence[LabelledClip | Problem]:
        stored = self.shards[number]
        try:
            with suspected(1 + number):
                spans = {(0.0, stored.record.duration): []} if self.whole_videos else distinct_clips(stored.record)
                if not spans:
                    raise BadSample("it has no captions")
                videos = self.reader.read(stored, list(spans), None)
        except BadSample as error:
            return [Problem(stored.key, str(error))]
        return [LabelledClip(number, video, texts) for video, texts in zip(videos, spans.values(), strict=True)]
