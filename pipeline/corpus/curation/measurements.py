"""Numbers about every record of a set, kept in a file for each shard, so that nothing is measured twice."""

import json
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, published
from datamodules.core.progress import with_progress
from datamodules.shards.format.job import Share
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from pipeline.corpus.extraction.storing import digest_of, inputs_digest, require_whole

VERSION = 1
"""Part of each folder's name. Raise it when a measurement changes, and the old ones are passed over."""

Arrays = Mapping[str, np.ndarray]
Measure = Callable[[list[int]], Generator[Arrays | Problem, None, None]]
"""One result for each record of the shards with these numbers, in order. Each array may have any length."""


class Ragged(NamedTuple):
    """The arrays of a shard's records, end to end."""

    values: np.ndarray
    edges: np.ndarray

    def of(self, record: int) -> np.ndarray:
        return self.values[self.edges[record] : self.edges[record + 1]]

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.edges)

    @property
    def owners(self) -> np.ndarray:
        """The record of each value."""
        return np.repeat(np.arange(len(self.counts)), self.counts)


@dataclass(frozen=True)
class Measurement:
    source: ShardSet
    folder: Path
    empty: Arrays
    """What stands for a record that could not be measured."""

    @classmethod
    def under(cls, root: Path, kind: str, source: ShardSet, empty: Arrays, *settings: object) -> "Measurement":
        return cls(source, root / f"{kind}-{digest_of([VERSION, inputs_digest(source), *settings])}", empty)

    def missing(self, share: Share) -> list[int]:
        own = range(len(self.source.shards))[share.rank :: share.world_size]
        return [shard for shard in own if not self._path(shard).exists()]

    def take(self, share: Share, measure: Measure, doing: str, on_record: Callable[[], None] | None) -> None:
        if not (shards := self.missing(share)):
            return
        make_writable_folder(self.folder)
        with (
            closing(measure(shards)) as measured,
            closing(with_progress(measured, doing, int(self.source.counts[shards].sum()))) as results,
        ):
            for shard in shards:
                self._write(shard, islice(results, self.source.counts[shard]), on_record)
            next(results, None)  # Lets the bar count the last one.

    def read(self, shard: int, name: str) -> Ragged:
        file = self.open(shard)
        return Ragged(file.get_tensor(name), file.get_tensor(f"{name}.edges"))

    def faults(self, shard: int) -> dict[int, str]:
        return dict(json.loads(self.open(shard).metadata()["faults"]))

    def open(self, shard: int) -> Any:
        return open_arrays(self._path(shard))

    def _path(self, shard: int) -> Path:
        return self.folder / f"{shard:06d}.safetensors"

    def _write(self, shard: int, results: Iterator[Arrays | Problem], on_record: Callable[[], None] | None) -> None:
        columns, faults = {name: [empty] for name, empty in self.empty.items()}, []
        for number, result in enumerate(results):
            if isinstance(result, Problem):
                folder, entry = self.source.shards[shard]
                require_whole(folder, entry.name)
                faults.append((number, result.reason))
            for name, column in columns.items():
                column.append((self.empty if isinstance(result, Problem) else result)[name])
            if on_record:
                on_record()
        arrays = {name: np.concatenate(column).astype(self.empty[name].dtype) for name, column in columns.items()}
        arrays |= {f"{name}.edges": np.cumsum([len(one) for one in column]) for name, column in columns.items()}
        write_arrays(self._path(shard), arrays, {"faults": json.dumps(faults)})


def write_arrays(path: Path, arrays: dict[str, np.ndarray], notes: dict[str, str] | None = None) -> None:
    with published(path) as file:
        file.write(save(arrays, notes))


def open_arrays(path: Path) -> Any:
    try:
        return safe_open(os.fspath(path), "numpy")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}); delete it, and it is measured again") from error
