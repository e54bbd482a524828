"""Writing one stream as shards that mirror those it was made from."""

import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from datamodules.progress import with_progress
from datamodules.record import Record
from datamodules.shards import storage
from datamodules.shards.manifest import Extractor, Manifest
from datamodules.shards.shardset import ShardSet
from datamodules.shards.writer import Problem, WriteReport, conclude, write_shard

Made = tuple[Record, bytes] | Problem
"""A record with its member of the new stream, or why it has none."""


class StreamMaker(ABC):
    def __init__(self, source: ShardSet, extractor: Extractor) -> None:
        self.source, self.extractor = source, extractor
        self.dropped_captions: list[Problem] = []
        self.without_texts = 0
        """How many records were stored with an empty list of texts."""

    @abstractmethod
    def make(self, shard: int) -> Generator[Made, None, None]:
        """One result for each record of the source's shard, in order."""


def store(maker: StreamMaker, stream: str, out: Path) -> WriteReport:
    source = maker.source
    extension = f"{stream}.json" if maker.extractor.holds_texts else f"{stream}.npy"
    left_out: list[Problem] = []
    ticks = with_progress(range(len(source)), "Extracting", len(source))

    def members(results: Iterator[Made]) -> Iterator[tuple[Record, dict[str, bytes]]]:
        for result in results:
            next(ticks)
            if isinstance(result, Problem):
                left_out.append(result)
            else:
                yield result[0], {extension: result[1]}

    entries = []
    for shard, (_, entry) in enumerate(source.shards):
        with closing(maker.make(shard)) as results:
            entries.append(write_shard(out / entry.name, members(results)))
    next(ticks, None)

    report = conclude(out, entries, left_out, maker.dropped_captions)
    (folder,) = source.folders
    joins = folder if storage.is_remote(folder) else os.path.relpath(folder, out.resolve())
    Manifest(entries, streams={stream: maker.extractor}, joins=joins).write(out)
    return report
