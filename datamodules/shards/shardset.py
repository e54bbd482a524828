"""A set of shards, opened from a folder, a brace pattern or a URL."""

from __future__ import annotations

import hashlib
import os
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np
from braceexpand import braceexpand

from datamodules.errors import BadSample, UserError
from datamodules.shards import storage
from datamodules.shards.index import IndexCache
from datamodules.shards.manifest import MANIFEST_NAME, Extractor, Manifest, ShardEntry, StreamKind, VideoSummary
from datamodules.shards.stored import StoredRecord


class ShardFolder:
    """A folder with a manifest and, through `joins`, the folders that it was extracted from."""

    def __init__(self, location: str) -> None:
        self.location = location
        try:
            self.manifest = Manifest.read(location)
        except FileNotFoundError as error:
            raise UserError(
                f"found no shards at {location}: it has no {MANIFEST_NAME}. "
                "Check the path, or write shards there with `vidlang prepare`"
            ) from error
        except ImportError as error:
            raise UserError(f"cannot open {location}: {error}") from error
        self.entries = {entry.name: entry for entry in self.manifest.shards}
        self._indexes = IndexCache()

    @cached_property
    def joined(self) -> ShardFolder | None:
        """None also when that folder is gone: features stay usable after their videos are deleted."""
        if self.manifest.joins is None:
            return None
        try:
            return ShardFolder(storage.join(self.location, self.manifest.joins))
        except UserError:
            return None

    @property
    def video(self) -> VideoSummary | None:
        return self.manifest.video or (self.joined.video if self.joined else None)

    @property
    def streams(self) -> dict[str, Extractor]:
        inherited = self.joined.streams if self.joined else {}
        return {
            **self.manifest.streams,
            **{name: e for name, e in inherited.items() if name not in self.manifest.streams},
        }

    def read(self, name: str, record: int | str) -> StoredRecord:
        """The record of shard `name` with this number or key."""
        shard = storage.join(self.location, name)
        index = self._indexes.get(shard, self.entries[name].digest)
        key = record if isinstance(record, str) else index.keys[record]
        if key not in index.records:
            raise BadSample(f"{shard} does not hold it")
        joined = partial(self._read_joined, name, key) if self.manifest.joins else None
        return StoredRecord(key, shard, index.records[key], joined)

    def _read_joined(self, name: str, key: str) -> StoredRecord:
        if self.joined is None or name not in self.joined.entries:
            raise UserError(f"{self.location} joins to {name} in {self.manifest.joins}, which is gone; put it back")
        return self.joined.read(name, key)


class ShardSet:
    """The shards that `location` names: prepared folders or tars inside them, with braces expanded.

    Opening reads only manifests, so it costs the same for any number of records.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self.folders: dict[str, ShardFolder] = {}
        self.shards: list[tuple[ShardFolder, ShardEntry]] = []
        for path in _expand(self.location):
            self._add(storage.absolute(path))
        if len({(folder.location, entry.name) for folder, entry in self.shards}) < len(self.shards):
            raise UserError(f"{self.location} names a shard twice; correct the pattern")
        self.counts = np.array([entry.records for _, entry in self.shards], dtype=np.int64)
        self._ends = np.cumsum(self.counts)
        if not len(self):
            raise UserError(f"{self.location} holds no records; check the path")

    def _add(self, path: str) -> None:
        location, name = posixpath.split(path) if path.endswith(".tar") else (path, None)
        if location not in self.folders:
            self.folders[location] = ShardFolder(location)
        folder = self.folders[location]
        if name is not None and name not in folder.entries:
            raise UserError(f"the manifest in {location} lists no shard {name}; correct the pattern")
        entries = folder.manifest.shards if name is None else [folder.entries[name]]
        self.shards += [(folder, entry) for entry in entries]

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __iter__(self) -> Iterator[StoredRecord]:
        for shard, count in enumerate(self.counts):
            for record in range(count):
                yield self.read(shard, record)

    def __getitem__(self, number: int) -> StoredRecord:
        shard = int(np.searchsorted(self._ends, number, side="right"))
        return self.read(shard, number - int(self._ends[shard] - self.counts[shard]))

    def read(self, shard: int, record: int) -> StoredRecord:
        folder, entry = self.shards[shard]
        return folder.read(entry.name, record)

    @property
    def video(self) -> VideoSummary | None:
        """The coarsest folder's summary, or None unless every folder has video."""
        summaries = [folder.video for folder in self.folders.values()]
        present = [summary for summary in summaries if summary]
        return min(present, key=lambda s: (s.short_side, s.fps)) if len(present) == len(summaries) else None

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
        return hashlib.sha256("".join(entry.digest for _, entry in self.shards).encode()).hexdigest()[:16]

    def damaged_shards(self) -> dict[str, str]:
        """The tars that are missing or not of the size that the manifest gives, each with the reason."""

        def fault(shard: tuple[ShardFolder, ShardEntry]) -> tuple[str, str | None]:
            location, expected = storage.join(shard[0].location, shard[1].name), shard[1].bytes
            try:
                size = storage.size_of(location)
            except OSError as error:
                return location, "is missing" if isinstance(error, FileNotFoundError) else f"is unreachable ({error})"
            return location, None if size == expected else f"has {size} bytes where the manifest lists {expected}"

        with ThreadPoolExecutor(16) as pool:
            return {location: reason for location, reason in pool.map(fault, self.shards) if reason}

    def require_whole(self) -> None:
        if damaged := self.damaged_shards():
            location, reason = next(iter(damaged.items()))
            raise UserError(
                f"{location} {reason} ({len(damaged)} of {len(self.shards)} shards are affected); "
                "copy the shards again, or name the others with a brace pattern"
            )


def _expand(pattern: str) -> list[str]:
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:  # A lone brace is part of a name.
        return [pattern]
