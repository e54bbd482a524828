"""A set of shards, opened from folders, brace patterns, URLs or commands."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.redaction import without_secrets
from datamodules.shards.folders import ShardFolder, open_folder
from datamodules.shards.format.manifest import Extractor, ShardEntry, StreamKind, VideoSummary
from datamodules.shards.naming import datasets_in, stores_in
from datamodules.shards.ordering.mixture import CYCLE, MixedOrder, slots_for
from datamodules.shards.ordering.order import Order, RecordOrder
from datamodules.shards.stored import StoredRecord
from datamodules.shards.stores import Store

_SPREAD_SHARDS = 32


class ShardSet:
    """The shards that `location` names, as docs/data.md describes.

    Opening prepared shards reads only manifests, so it costs the same for any number of records.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.given_location = os.fspath(location)
        """What opens these shards again. `location` is for printing and storing, and hides any signature."""
        self.location = without_secrets(self.given_location)
        self._datasets = datasets_in(self.given_location)
        named = [stores_in(dataset.pattern) for dataset in self._datasets]
        self.folders = _open_folders([one for some in named for one in some])
        self.shards: list[tuple[ShardFolder, ShardEntry]] = []
        self._edges = [0]
        for dataset, some in zip(self._datasets, named, strict=True):
            shards = [shard for store, name in some for shard in _named(self.folders[store.location], name)]
            if not any(entry.records for _, entry in shards):
                problems = (problem for folder, entry in shards for problem in folder.left_out(entry.name))
                cause = next((f" ({problem.key}: {problem.reason})" for problem in problems), "")
                raise UserError(f"{dataset.pattern} holds no records{cause}; check the path")
            self.shards += shards
            self._edges.append(len(self.shards))
        if len({(folder.location, entry.name) for folder, entry in self.shards}) < len(self.shards):
            raise UserError(f"{self.location} names a shard twice; correct the pattern")
        self.counts = np.array([entry.records for _, entry in self.shards], dtype=np.int64)
        self._ends = np.cumsum(self.counts)
        self._weights = [dataset.weight for dataset in self._datasets if dataset.weight and len(self._datasets) > 1]
        self.is_piped = any(folder.store.is_piped for folder in self.folders.values())

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __iter__(self) -> Iterator[StoredRecord]:
        for shard, count in enumerate(self.counts):
            for record in range(count):
                yield self.read(shard, record)

    def __getitem__(self, number: int) -> StoredRecord:
        return self.read(*self.place_of(number))

    def place_of(self, number: int) -> tuple[int, int]:
        """A record's shard, and its number within that."""
        shard = int(np.searchsorted(self._ends, number, side="right"))
        return shard, number - int(self._ends[shard] - self.counts[shard])

    def read(self, shard: int, record: int) -> StoredRecord:
        folder, entry = self.shards[shard]
        return folder.read(entry.name, record)

    def prefetch(self, shard: int) -> None:
        folder, entry = self.shards[shard]
        if folder.store.is_piped:
            folder.tar(entry.name).prefetch()

    def order(self, seed: int) -> Order:
        return (
            MixedOrder(self._counts_by_dataset, self._weights, seed)
            if self._weights
            else RecordOrder(self.counts, seed)
        )

    def spread(self, most: int) -> list[int]:
        """The numbers of some records, evenly spaced. They lie in few shards, as opening one can mean a download."""
        filled = np.flatnonzero(self.counts)
        if len(self) > most or self.is_piped:
            filled = filled[evenly(len(filled), _SPREAD_SHARDS)]
        numbers = np.concatenate([np.arange(self._ends[s] - self.counts[s], self._ends[s]) for s in filled])
        return numbers[evenly(len(numbers), most)].tolist()

    def describe_mixture(self) -> list[str]:
        slots = slots_for(self._weights).tolist() if self._weights else []
        return [
            without_secrets(f"  {count / CYCLE:.1%} of each batch from the {counts.sum()} records of {dataset.pattern}")
            for count, counts, dataset in zip(slots, self._counts_by_dataset, self._datasets, strict=False)
        ]

    @property
    def _counts_by_dataset(self) -> list[np.ndarray]:
        return [self.counts[first:stop] for first, stop in pairwise(self._edges)]

    @property
    def is_remote(self) -> bool:
        return any(folder.is_remote for folder in self.folders.values())

    @property
    def video(self) -> VideoSummary | None:
        """The coarsest folder's summary, or None unless every folder has video."""
        summaries = [folder.video for folder in self.folders.values()]
        present = [summary for summary in summaries if summary]
        return min(present, key=lambda s: (s.short_side, s.fps)) if len(present) == len(summaries) else None

    @property
    def has_sound(self) -> bool:
        return any(folder.has_sound for folder in self.folders.values())

    @property
    def split(self) -> str | None:
        """What `prepare` was given as `--split`."""
        return "+".join(dict.fromkeys(folder.split for folder in self.folders.values() if folder.split)) or None

    @property
    def streams(self) -> dict[str, Extractor]:
        """The streams that every folder has from one extractor, the newest first."""
        first, *others = (folder.streams for folder in self.folders.values())
        return {name: made_by for name, made_by in first.items() if all(o.get(name) == made_by for o in others)}

    def streams_of(self, kind: StreamKind) -> dict[str, Extractor]:
        return {name: made_by for name, made_by in self.streams.items() if made_by.kind == kind}

    @property
    def fingerprint(self) -> str:
        """The same for the same records in the same shards, wherever they are kept."""
        mixture = str((self._edges, slots_for(self._weights).tolist())) if self._weights else ""
        return hashlib.sha256(("".join(entry.digest for _, entry in self.shards) + mixture).encode()).hexdigest()[:16]

    def damaged_shards(self) -> dict[str, str]:
        """The tars that are missing or not of the size that the manifest gives, each with the reason."""
        entries: dict[ShardFolder, list[ShardEntry]] = {}
        for folder, entry in self.shards:
            entries.setdefault(folder, []).append(entry)
        return {tar: reason for folder, some in entries.items() for tar, reason in folder.damaged(some).items()}

    def require_whole(self) -> None:
        if damaged := self.damaged_shards():
            location, reason = next(iter(damaged.items()))
            raise UserError(
                f"{location} {reason} ({len(damaged)} of {len(self.shards)} shards are affected); "
                "copy the shards again, or name the others with a brace pattern"
            )


def _open_folders(named: list[tuple[Store, str | None]]) -> dict[str, ShardFolder]:
    names: dict[str, list[str | None]] = {}
    stores = {store.location: store for store, _ in named}
    for store, name in named:
        names.setdefault(store.location, []).append(name)
        if name in store.signatures:
            stores[store.location].signatures[name] = store.signatures[name]
    return {
        location: open_folder(stores[location], None if None in some else [name for name in some if name])
        for location, some in names.items()
    }


def _named(folder: ShardFolder, name: str | None) -> list[tuple[ShardFolder, ShardEntry]]:
    if name is not None and name not in folder.entries:
        raise UserError(f"the manifest in {folder.location} lists no shard {name}; correct the pattern")
    return [(folder, entry) for entry in (folder.manifest.shards if name is None else [folder.entries[name]])]


def evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
