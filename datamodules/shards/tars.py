"""Reading one record's bytes from a tar on disk or at a URL."""

from __future__ import annotations

import os
import tarfile
from collections import deque
from dataclasses import dataclass
from typing import Any
from weakref import ref

from datamodules.core.lazy import lazy
from datamodules.io import cache, storage
from datamodules.shards.format.index import Checksums, Members
from datamodules.workers.heartbeat import waiting_for_storage
from datamodules.workers.pending_reads import reading

NPY_HEADER_BYTES = 128
_HEAD_BYTES = 2**16
"""Reading this much from a disk costs little more than reading a page."""
_MOST_HELD_OPEN = 128
"""Well under the usual limit of 1,024 descriptors, though a process may have more shards than that in use."""
_PIECE_BYTES = 2**15
_WHOLE_BYTES = 2**18
"""A record of up to this size costs less in one request than in several that would leave some of it out."""
_MOST_PIECES_A_REQUEST = 128
_HELD_PIECES = 2 * _MOST_PIECES_A_REQUEST
_NEIGHBOUR_BYTES = 2**12


@dataclass(frozen=True)
class Tar:
    location: str

    def reader(self, members: Members, sums: Checksums | None = None) -> storage.Read:
        """For these members, their headers, and the tables of their checksums."""
        return _LocalRecord(self._file, members).read

    def prefetch(self) -> None:
        """Start what must happen before any of it can be read."""

    @lazy
    def _file(self) -> _LocalFile:
        return _LocalFile(self.location)


class _Descriptor:
    """Closed when its last user lets go, so that no thread loses it in the middle of a read."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Any = os.close) -> None:
        close(self.number)


class _LocalFile:
    """Stays open from record to record, as opening a file is the slow part of a read on a cluster's file system."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._descriptor: _Descriptor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _LocalFile, (self.location,)

    def try_to_read(self, offset: int, size: int) -> bytes:
        """Too few bytes if anything goes wrong."""
        with waiting_for_storage(), reading(self.location):
            try:
                descriptor = self._descriptor or self._open()
                return os.pread(descriptor.number, size, offset)
            except OSError:
                self._descriptor = None
                return b""

    def _open(self) -> _Descriptor:
        self._descriptor = descriptor = _Descriptor(os.open(self.location, os.O_RDONLY))
        _held_open.append(ref(self))
        if len(_held_open) > _MOST_HELD_OPEN and (oldest := _held_open.popleft()()):
            oldest._descriptor = None
        return descriptor


_held_open: deque[ref[_LocalFile]] = deque()


class _LocalRecord:
    """Takes all of a small record in one read.

    Of a large one that read takes the small members and the header of the array after them. They say which rows are
    wanted, and the rest is left on the disk.
    """

    def __init__(self, file: _LocalFile, members: Members) -> None:
        self._file = file
        spans = sorted(members.values())
        self._start = self._end = spans[0][0] if spans else 0
        for offset, size in spans:
            if offset - self._start < _HEAD_BYTES:
                fits = offset + size - self._start <= _HEAD_BYTES
                self._end = offset + (size if fits else min(size, NPY_HEADER_BYTES))
        self._head: bytes | None = None

    def read(self, offset: int, size: int) -> bytes:
        if self._start <= offset and offset + size <= self._end:
            if self._head is None:
                self._head = self._file.try_to_read(self._start, self._end - self._start)
            content = self._head[offset - self._start : offset - self._start + size]
        else:
            content = self._file.try_to_read(offset, size)
        # That one retries, and tells a cut tar from a failing disk.
        return content if len(content) == size else storage.read_range(self._file.location, offset, size)


@dataclass(frozen=True)
class RemoteTar(Tar):
    version: str
    """Keeps the cached pieces of a replaced tar from being used."""

    def reader(self, members: Members, sums: Checksums | None = None) -> storage.Read:
        stretches: list[_Stretch] = []
        for (offset, size), extension in sorted(zip(members.values(), members, strict=True)):
            start = max(0, offset - max(tarfile.BLOCKSIZE, sums[extension][1] if sums else 0))
            if stretches and start - stretches[-1].end <= _NEIGHBOUR_BYTES:
                start = stretches.pop().start
            stretches.append(_Stretch(self, start, offset + size))

        def read(offset: int, size: int) -> bytes:
            stretch = next((one for one in stretches if one.start <= offset and offset + size <= one.end), None)
            return stretch.read(offset, size) if stretch and size else storage.read_range(self.location, offset, size)

        return read


class _Stretch:
    """Neighbouring members, cut into pieces that never reach into another record, which another host may be reading."""

    def __init__(self, tar: RemoteTar, start: int, end: int) -> None:
        self._tar, self.start, self.end = tar, start, end
        self._piece_bytes = max(1, end - start) if end - start <= _WHOLE_BYTES else _PIECE_BYTES
        self._held: dict[int, bytes] = {}
        self._streak = range(0)
        """The pieces last fetched one after another. The longer it grows, the further a request reads ahead."""

    def read(self, offset: int, size: int) -> bytes:
        first, skipped = divmod(offset - self.start, self._piece_bytes)
        last = (offset + size - 1 - self.start) // self._piece_bytes
        return b"".join([self._piece(number, last) for number in range(first, last + 1)])[skipped : skipped + size]

    def _piece(self, number: int, last_wanted: int) -> bytes:
        if number not in self._held:
            while len(self._held) > _HELD_PIECES:
                del self._held[next(iter(self._held))]
            if (cached := cache.load(self._name(number), self._edge(number + 1) - self._edge(number))) is not None:
                self._held[number] = cached
            else:
                self._fetch(number, last_wanted)
        return self._held[number]

    def _fetch(self, first: int, last_wanted: int) -> None:
        streak = self._streak if first == self._streak.stop else range(first, first)
        stop = first + min(max(last_wanted + 1 - first, len(streak)), _MOST_PIECES_A_REQUEST)
        self._streak = range(streak.start, stop)
        content = storage.read_range(self._tar.location, self._edge(first), self._edge(stop) - self._edge(first))
        for number, at in enumerate(range(0, len(content), self._piece_bytes), first):
            self._held[number] = content[at : at + self._piece_bytes]
            cache.keep(self._name(number), self._held[number])

    def _edge(self, number: int) -> int:
        return min(self.end, self.start + number * self._piece_bytes)

    def _name(self, number: int) -> str:
        return cache.name_for(self._tar, self._edge(number), self._edge(number + 1))
