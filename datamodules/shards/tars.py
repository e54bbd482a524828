"""Reading one record's bytes from a tar on disk or at a URL."""

from __future__ import annotations

import tarfile
from dataclasses import dataclass
from functools import partial

from datamodules.shards import cache, storage
from datamodules.shards.index import Members

_PIECE_BYTES = 2**15
_WHOLE_BYTES = 2**18
"""A record of up to this size costs less in one request than in several that would leave some of it out."""
_MOST_PIECES_A_REQUEST = 128
_HELD_PIECES = 2 * _MOST_PIECES_A_REQUEST
_NEIGHBOUR_BYTES = 2**12


@dataclass(frozen=True)
class Tar:
    location: str

    def reader(self, members: Members) -> storage.Read:
        """For these members and their headers."""
        return partial(storage.read_range, self.location)

    def prefetch(self) -> None:
        """Start what must happen before any of it can be read."""


@dataclass(frozen=True)
class RemoteTar(Tar):
    version: str
    """Keeps the cached pieces of a replaced tar from being used."""

    def reader(self, members: Members) -> storage.Read:
        stretches: list[_Stretch] = []
        for offset, size in sorted(members.values()):
            start = max(0, offset - tarfile.BLOCKSIZE)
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
