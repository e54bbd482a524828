"""The index beside each tar: the byte range and the checksum of every member."""

import json
from pathlib import Path

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.files import parse_versioned, publish
from datamodules.shards.format import checksums
from datamodules.shards.format.checksums import Checksum
from datamodules.shards.format.manifest import FORMAT_VERSION

Members = dict[str, tuple[int, int]]
"""A record's members by extension, each as (offset, size) in the tar."""
Checksums = dict[str, Checksum]

_ABSENT = (-1, -1)


class ShardIndex:
    """Held as arrays: a process may keep hundreds open, and as dictionaries each would take over a megabyte."""

    def __init__(self, records: dict[str, Members], sums: dict[str, list[int]] | None = None) -> None:
        """`sums` has, for each extension, the two numbers of each record's checksum in one flat list."""
        self._keys = np.array([key.encode() for key in records], dtype=np.bytes_)
        self._sorted = np.argsort(self._keys).astype(np.int32)
        self._extensions = list({extension: None for members in records.values() for extension in members})
        spans = [n for members in records.values() for e in self._extensions for n in members.get(e, _ABSENT)]
        self._spans = np.array(spans, dtype=np.int64).reshape(len(records), len(self._extensions), 2)
        self._sums = None
        if sums is not None and self._extensions:
            columns = [np.array(sums[extension], dtype=np.int64).reshape(-1, 2) for extension in self._extensions]
            self._sums = np.stack(columns, axis=1).reshape(self._spans.shape)

    def key(self, number: int) -> str:
        return self._keys.item(number).decode()

    def members(self, number: int) -> Members:
        spans = zip(self._extensions, self._spans[number].tolist(), strict=True)
        return {extension: (offset, size) for extension, (offset, size) in spans if offset >= 0}

    def checksums(self, number: int) -> Checksums | None:
        return None if self._sums is None else dict(zip(self._extensions, self._sums[number].tolist(), strict=True))

    def find(self, key: str) -> int | None:
        place = int(self._keys.searchsorted(key.encode(), sorter=self._sorted))
        return int(self._sorted[place]) if place < len(self._keys) and self.key(self._sorted[place]) == key else None


def index_location(shard: str) -> str:
    return shard.removesuffix(".tar") + ".index.json"


def write_index(shard: Path, records: dict[str, Members], digest: str, sums: list[Checksums] | None = None) -> None:
    fields = {"format": "vidlang-index", "version": 1, "digest": digest, "records": records}
    if sums is not None:
        extensions = dict.fromkeys(extension for members in records.values() for extension in members)
        columns = {e: [number for record in sums for number in record.get(e, (0, 0))] for e in extensions}
        fields |= {"version": FORMAT_VERSION, "checksums": columns}
    publish(Path(index_location(str(shard))), json.dumps(fields, separators=(",", ":")))


def parse_index(content: bytes, location: str, digest: str) -> ShardIndex:
    fields = parse_versioned(content, location, "vidlang-index", FORMAT_VERSION)
    if fields.get("digest") != digest:
        raise UserError(f"{location} does not belong to the shard that the manifest lists; write the shards again")
    try:
        sums = fields["checksums"] if fields["version"] > 1 else fields.get("checksums")
        if sums is not None and not checksums.AVAILABLE:
            checksums.warn_unavailable()
        return ShardIndex(fields["records"], sums if checksums.AVAILABLE else None)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{location} is damaged ({error!r}); restore it or write the shards again") from error
