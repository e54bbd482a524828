"""Writing WebDataset tars, each with its index."""

import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from datamodules.errors import UserError
from datamodules.files import make_writable_folder, publish, published
from datamodules.record import Caption, Record
from datamodules.shards.index import Members, index_location, write_index
from datamodules.shards.manifest import MANIFEST_NAME, ShardEntry

LEFT_OUT_NAME = "left_out.jsonl"


@dataclass(frozen=True)
class Problem:
    key: str
    reason: str


@dataclass(frozen=True)
class WriteReport:
    """What `prepare` or `extract` stored, and what it could not."""

    videos: int
    captions: int
    shards: int
    left_out: list[Problem]
    dropped_captions: list[Problem]


def key_for(video_id: str) -> str:
    """A distinct key for each id. WebDataset ends a key at its first dot, so dots and slashes are escaped."""
    return re.sub(r"[^A-Za-z0-9_-]+", lambda match: "%" + match[0].encode().hex("%").upper(), video_id)


def encode_features(features: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(features, dtype=np.float16))
    return buffer.getvalue()


def encode_texts(texts: Iterable[Caption], duration: float) -> bytes:
    """In order of time. An untimed text is stored as lasting the whole video."""
    rows = [(0.0, duration, text.text) if text.start is None else (text.start, text.end, text.text) for text in texts]
    rows.sort(key=lambda row: row[0])
    return json.dumps([{"text": text, "start": start, "end": end} for start, end, text in rows]).encode()


def claim_folder(folder: Path) -> None:
    if (folder / MANIFEST_NAME).exists():
        raise UserError(f"{folder} already holds shards; choose another --out, or delete that folder first")
    if foreign := [tar for tar in folder.glob("shard-*.tar") if not Path(index_location(str(tar))).exists()]:
        raise UserError(f"{foreign[0]} was not written by vidlang and could be overwritten; choose another --out")
    make_writable_folder(folder)


def write_shard(path: Path, records: Iterable[tuple[Record, dict[str, bytes]]]) -> ShardEntry:
    """Store each record with its other members, which are given by extension."""
    from webdataset import TarWriter

    index: dict[str, Members] = {}
    digest = hashlib.sha256()
    captions = 0
    # PAX headers, because plain ones cannot hold a name of over 100 bytes.
    with published(path) as file, TarWriter(file, encoder=False, mtime=0, format="PAX_FORMAT") as tar:
        for record, members in records:
            key, description = key_for(record.video_id), record.to_json()
            index[key] = {}
            for extension, content in {"json": description, **members}.items():
                tar.write({"__key__": key, extension: content})
                padding = -len(content) % tarfile.BLOCKSIZE
                index[key][extension] = (tar.tarstream.offset - padding - len(content), len(content))
            digest.update(description)
            captions += len(record.captions)
        # Before the tar appears, so that a tar without an index is never ours.
        write_index(path, index, digest.hexdigest()[:16])
    return ShardEntry(path.name, len(index), captions, path.stat().st_size, digest.hexdigest()[:16])


def conclude(folder: Path, shards: list[ShardEntry], left_out: list[Problem], dropped: list[Problem]) -> WriteReport:
    """Name everything that was left out in a file, and refuse a result with no video."""
    lines = [
        json.dumps({"what": what, **asdict(problem)}) + "\n"
        for what, problems in (("video", left_out), ("caption", dropped))
        for problem in problems
    ]
    publish(folder / LEFT_OUT_NAME, "".join(lines))
    videos = sum(shard.records for shard in shards)
    if not videos:
        first = f" The first, {left_out[0].key}: {left_out[0].reason}." if left_out else ""
        raise UserError(f"none of the {len(left_out)} videos could be stored.{first} See {folder / LEFT_OUT_NAME}")
    return WriteReport(videos, sum(shard.captions for shard in shards), len(shards), left_out, dropped)
