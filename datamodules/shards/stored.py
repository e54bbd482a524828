"""One record in storage, read a member or a few rows at a time."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import BinaryIO, cast

import numpy as np

from datamodules.errors import BadSample
from datamodules.record import Record
from datamodules.shards import storage
from datamodules.shards.index import Members

# Source bytes keep their container, so a video member is whichever is none of these.
_OTHER_MEMBERS = ("json", ".npy")
_NPY_HEADER_BYTES = 128


class StoredRecord:
    """`joined` finds the same key in the shards that these were extracted from; it is called only if needed."""

    def __init__(self, key: str, shard: str, members: Members, joined: Callable[[], StoredRecord] | None) -> None:
        self.key = key
        self.shard = shard
        self.members = members
        self._joined = joined

    @cached_property
    def record(self) -> Record:
        return Record.from_json(storage.read_range(self.shard, *self.members["json"]))

    def video_file(self) -> BinaryIO:
        for extension, (offset, size) in self.members.items():
            if not extension.endswith(_OTHER_MEMBERS):
                return cast(BinaryIO, storage.RangeFile(self.shard, offset, size))
        if self._joined is None:
            raise BadSample("it has no video member")
        return self._joined().video_file()

    def features(self, stream: str) -> FeatureRows:
        if member := self.members.get(f"{stream}.npy"):
            return FeatureRows(self.shard, *member)
        if self._joined is None:
            raise BadSample(f"it has no {stream} features")
        return self._joined().features(stream)


class FeatureRows:
    """A stored fp16 array whose first axis is time."""

    def __init__(self, shard: str, offset: int, size: int) -> None:
        self._shard = shard
        header_size, self.shape = _parse_header(storage.read_range(shard, offset, min(size, _NPY_HEADER_BYTES)))
        self._start = offset + header_size
        self._row_bytes = 2 * math.prod(self.shape[1:])
        if not self.shape[0] or header_size + self.shape[0] * self._row_bytes != size:
            raise BadSample(f"its features of shape {self.shape} do not fill their {size} bytes")

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, first: int, stop: int) -> np.ndarray:
        data = storage.read_range(self._shard, self._start + first * self._row_bytes, (stop - first) * self._row_bytes)
        # All exponent bits set marks infinity or NaN; np.isfinite is many times slower on fp16.
        if (np.frombuffer(data, np.uint16) & 0x7FFF).max() >= 0x7C00:
            raise BadSample("its features hold values that are not finite")
        return np.frombuffer(data, np.float16).reshape(stop - first, *self.shape[1:])


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[int, tuple[int, ...]]:
    file = io.BytesIO(header)
    try:
        np.lib.format.read_magic(file)
        shape, column_major, dtype = np.lib.format.read_array_header_1_0(file)
    except ValueError as error:
        raise BadSample(f"its features have a damaged header ({error})") from error
    if dtype != np.float16 or column_major or len(shape) < 2:
        raise BadSample(f"its features are {dtype} of shape {shape}, not rows of float16")
    return file.tell(), shape
