"""The index beside each tar: the byte range of every member."""

import json
from functools import lru_cache
from pathlib import Path

from datamodules.errors import UserError
from datamodules.files import parse_versioned, publish
from datamodules.shards import storage
from datamodules.shards.manifest import FORMAT_VERSION

Members = dict[str, tuple[int, int]]
"""A record's members by extension, each as (offset, size) in the tar."""


class ShardIndex:
    def __init__(self, records: dict[str, Members]) -> None:
        self.records = records
        self.keys = list(records)


def index_location(shard: str) -> str:
    return shard.removesuffix(".tar") + ".index.json"


def write_index(shard: Path, records: dict[str, Members], digest: str) -> None:
    fields = {"format": "vidlang-index", "version": FORMAT_VERSION, "digest": digest, "records": records}
    publish(Path(index_location(str(shard))), json.dumps(fields, separators=(",", ":")))


def read_index(shard: str, digest: str) -> ShardIndex:
    location = index_location(shard)
    try:
        fields = parse_versioned(storage.read_file(location), location, "vidlang-index", FORMAT_VERSION)
    except FileNotFoundError as error:
        raise UserError(f"{location} is missing; copy each tar together with its index") from error
    if fields["digest"] != digest:
        raise UserError(f"{location} does not belong to the shard that the manifest lists; write the shards again")
    return ShardIndex(fields["records"])


class IndexCache:
    """The most recently used indexes. One process can need a window of shards from every lane at once."""

    def __init__(self) -> None:
        self.get = lru_cache(maxsize=512)(read_index)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return IndexCache, ()
