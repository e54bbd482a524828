"""Files of which each rank reads an equal share from the store, and gets the rest from the other ranks."""

from __future__ import annotations

import mmap
import zlib
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from datamodules.core.errors import BadSample, StorageError
from datamodules.io import storage
from pipeline.distributed.cluster import Cluster

BLOCK_BYTES = 2**24
"""The most that a rank asks of the store at once."""
ROUND_BYTES = 2**27
"""The most that the ranks exchange in one collective."""
_CRC_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # CRC-32 keeps a polynomial's constant term in the highest bit.


class SpreadFiles:
    """The files are laid end to end and cut into equal blocks, which the ranks take in turn. A round is a block each.

    Every rank must make each call on this, in the same order.
    """

    def __init__(self, folder: str, sizes: Mapping[str, int], cluster: Cluster) -> None:
        """Read this rank's blocks. If any rank cannot, all raise its StorageError."""
        self._folder, self._sizes, self._cluster = folder, sizes, cluster
        self._starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        total, ranks = max(1, sum(sizes.values())), cluster.world_size
        rounds = -(-total // min(ROUND_BYTES, ranks * BLOCK_BYTES))
        self._block_size = -(-total // (rounds * ranks))
        self._round, self._gathered = -1, np.empty(0, np.uint8)

        pieces: list[tuple[int, str, int, int]] = []
        self._blocks = cluster.on_every_rank(lambda: {n: self._read_block(n, pieces) for n in range(rounds)})
        self.checksums = dict.fromkeys(sizes, 0)
        """The CRC-32 of each whole file."""
        for _, name, size, checksum in sorted(piece for some in cluster.gather(pieces) for piece in some):
            self.checksums[name] = joined_checksum(self.checksums[name], checksum, size)

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        """Calls must go forward through the files, as what lies behind is freed."""
        start = self._starts[name] + offset
        end = start + (self._sizes[name] - offset if size is None else size)
        round_size, parts = self._block_size * self._cluster.world_size, []
        while start < end:
            number, first = divmod(start, round_size)
            parts.append(self._gather(number)[first : first + end - start].data)
            start += len(parts[-1])
        return b"".join(parts)

    def _gather(self, number: int) -> NDArray[np.uint8]:
        if number != self._round:
            own, ranks = self._blocks[number], self._cluster.world_size
            self._blocks = {later: block for later, block in self._blocks.items() if later > number}
            self._round, self._gathered = number, own
            if ranks > 1:
                self._gathered = np.empty(ranks * len(own), np.uint8)
                blocks = list(torch.from_numpy(self._gathered).chunk(ranks))
                dist.all_gather(blocks, torch.from_numpy(own), self._cluster.group)
        return self._gathered

    def _read_block(self, number: int, pieces: list[tuple[int, str, int, int]]) -> NDArray[np.uint8]:
        """Also notes in `pieces` the position, file, size and checksum of each range that it reads."""
        start = (number * self._cluster.world_size + self._cluster.rank) * self._block_size
        # Not from malloc, which would keep a freed block while the tensors that replace it take new memory.
        block = np.frombuffer(mmap.mmap(-1, self._block_size, mmap.MAP_PRIVATE), np.uint8)
        for name, first, last in self._files_between(start, start + self._block_size):
            location = storage.join(self._folder, name)
            try:
                content = storage.read_range(location, first - self._starts[name], last - first)
            except BadSample as error:
                raise StorageError(f"{location} is shorter on rank {self._cluster.rank} than rank 0 saw it") from error
            block[first - start : last - start] = np.frombuffer(content, np.uint8)
            pieces.append((first, name, len(content), zlib.crc32(content)))
        return block

    def _files_between(self, start: int, end: int) -> Iterator[tuple[str, int, int]]:
        for name, origin in self._starts.items():
            if (first := max(start, origin)) < (last := min(end, origin + self._sizes[name])):
                yield name, first, last


def joined_checksum(first: int, second: int, second_size: int) -> int:
    """The CRC-32 of two byte strings end to end. This is zlib's `crc32_combine`, which Python does not expose."""
    return _product(first, _power_of_x(8 * second_size)) ^ second


@cache
def _power_of_x(exponent: int) -> int:
    if exponent < 2:
        return _ONE >> exponent
    root = _power_of_x(exponent // 2)
    return _product(_product(root, root), _power_of_x(exponent % 2))


def _product(left: int, right: int) -> int:
    """Of two polynomials over GF(2), modulo CRC-32's."""
    product = 0
    for degree in range(32):
        if left & (_ONE >> degree):
            product ^= right
        right = (right >> 1) ^ (_CRC_POLYNOMIAL if right & 1 else 0)
    return product
