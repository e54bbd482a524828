"""Checksums of a tar's members, which let a reader verify just the bytes that it reads.

The index has one for each whole member. A large member also has a table, with one for each of its blocks. That lies in
the tar, as a comment in the member's extended header: other programs pass over it, the read that fetches a record's
JSON brings it along, and no process holds the tables of a whole shard.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache

from datamodules.core.errors import BadSample

try:
    from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh3_64_intdigest

    AVAILABLE = True
except ImportError:  # A bare GPU host can still draw shards and time a model on them.
    AVAILABLE = False

log = logging.getLogger("vidlang")

# These are part of the format.
BLOCK_BYTES = 2**14
_FIRST_BLOCK_BYTES = 128
"""An array's header, which is read by itself."""
_MOST_WITHOUT_TABLE = 2**16
_ENTRY_BYTES = 16
_MASK = 2**48 - 1
"""Any program's JSON keeps such a number exact."""

_SHIFT = BLOCK_BYTES - _FIRST_BLOCK_BYTES


Checksum = Sequence[int]
"""Two numbers: that of the whole member, and how far before the member its table starts, or 0 if it has none."""


def checksum_of(content: bytes) -> int:
    return xxh3_64_intdigest(content) & _MASK


def table_for(content: bytes, extension: str, checksum: int) -> str:
    """Empty for a member that is always read whole."""
    is_read_whole = len(content) <= _MOST_WITHOUT_TABLE or extension.endswith("json")
    return "" if is_read_whole else _entries(memoryview(content), _FIRST_BLOCK_BYTES, checksum)


def _entries(view: memoryview, first_block: int, seed: int) -> str:
    """Seeded by the index's checksum, so that another tar's member does not pass with its own table."""
    entries = [xxh3_64_digest(view[:first_block], seed)]
    for start in range(first_block, len(view), BLOCK_BYTES):
        entries.append(xxh3_64_digest(view[start : start + BLOCK_BYTES], seed))
    return b"".join(entries).hex()


def require_intact(content: bytes, extension: str, checksum: int) -> bytes:
    if xxh3_64_intdigest(content) & _MASK != checksum:
        raise _damaged(extension)
    return content


class VerifiedMember:
    """Its `read` takes a tar's offsets, as the one that it is given does."""

    __slots__ = ("_checksum", "_extension", "_offset", "_read", "_size", "_table_before", "_whole")

    def __init__(
        self, read: Callable[[int, int], bytes], extension: str, span: tuple[int, int], checksum: Checksum
    ) -> None:
        self._read, self._extension, self._whole = read, extension, b""
        (self._offset, self._size), (self._checksum, self._table_before) = span, checksum

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.view(offset, size))

    def view(self, offset: int, size: int) -> bytes | memoryview:
        """The same without a copy."""
        read, at = self._read, offset - self._offset
        if not self._table_before:
            if not self._whole:
                self._whole = require_intact(read(self._offset, self._size), self._extension, self._checksum)
            return memoryview(self._whole)[at : at + size]
        table = self._offset - self._table_before
        if not at and size == _FIRST_BLOCK_BYTES:  # Every record's array starts so.
            header = read(offset, size)
            if xxh3_64_hexdigest(header, self._checksum).encode() != read(table, _ENTRY_BYTES):
                raise _damaged(self._extension)
            return header
        first, stop = (at + _SHIFT) // BLOCK_BYTES, -(-(at + size + _SHIFT) // BLOCK_BYTES)
        start, end = first * BLOCK_BYTES - _SHIFT if first else 0, min(stop * BLOCK_BYTES - _SHIFT, self._size)
        listed = read(table + _ENTRY_BYTES * first, _ENTRY_BYTES * (stop - first))
        content = memoryview(read(self._offset + start, end - start))
        if _entries(content, BLOCK_BYTES if first else _FIRST_BLOCK_BYTES, self._checksum).encode() != listed:
            raise _damaged(self._extension)
        return content[at - start : at - start + size]


def _damaged(extension: str) -> BadSample:
    return BadSample(f"its .{extension} member is damaged: it does not match its checksum")


@cache
def warn_unavailable() -> None:
    log.warning("xxhash is not installed, so the checksums of shards are neither written nor verified")
