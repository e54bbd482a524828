"""Writing WebDataset tars, each with its index.

`webdataset.TarWriter` cannot give a member the extended header that holds its checksums, and a bare GPU host lacks it.
"""

import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.files import published
from datamodules.core.record import Caption, Record
from datamodules.shards.format import checksums
from datamodules.shards.format.index import Checksums, Members, write_index
from datamodules.shards.format.manifest import ShardEntry


@dataclass(frozen=True)
class Problem:
    key: str
    reason: str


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


def write_shard(path: Path, records: Iterable[tuple[Record, dict[str, bytes]]]) -> ShardEntry:
    """Store each record with its other members, which are given by extension."""
    index: dict[str, Members] = {}
    sums: list[Checksums] = []
    if not checksums.AVAILABLE:
        checksums.warn_unavailable()
    digest = hashlib.sha256()
    captions = 0
    # PAX headers, because plain ones cannot hold a name of over 100 bytes.
    with published(path) as file, tarfile.open(fileobj=file, mode="w|", format=tarfile.PAX_FORMAT) as tar:
        for record, members in records:
            key, description = key_for(record.video_id), record.to_json()
            if key in index:
                raise UserError(f"the video {record.video_id!r} is listed twice; give each video an id of its own")
            index[key] = {}
            sums.append({})
            for extension, content in {"json": description, **members}.items():
                index[key][extension], sums[-1][extension] = _add(tar, key, extension, content)
            digest.update(description)
            captions += len(record.captions)
        # Before the tar appears, so that no tar lacks its index.
        write_index(path, index, digest.hexdigest()[:16], sums if checksums.AVAILABLE else None)
    return ShardEntry(path.name, len(index), captions, path.stat().st_size, digest.hexdigest()[:16])


def _add(tar: tarfile.TarFile, key: str, extension: str, content: bytes) -> tuple[tuple[int, int], checksums.Checksum]:
    """The member's offset and size, and its checksum."""
    member = tarfile.TarInfo(f"{key}.{extension}")
    member.size, member.mode = len(content), 0o444
    checksum, table_before = checksums.checksum_of(content) if checksums.AVAILABLE else 0, 0
    if checksums.AVAILABLE and (table := checksums.table_for(content, extension, checksum)):
        member.pax_headers = {"comment": table}
        headers = member.tobuf(tar.format, tar.encoding, tar.errors)
        table_before = len(headers) - headers.index(table.encode())
    tar.addfile(member, io.BytesIO(content))
    padding = -len(content) % tarfile.BLOCKSIZE
    return (tar.offset - padding - len(content), len(content)), (checksum, table_before)
