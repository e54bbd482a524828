"""One record in storage, read a member or a few rows at a time."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from functools import lru_cache
from typing import BinaryIO, Self, cast

import numpy as np

from datamodules.core.errors import BadSample
from datamodules.core.lazy import lazy
from datamodules.core.record import Caption, Record, Skimmed
from datamodules.core.skimming import Outline, parse_json, parse_narration, skim
from datamodules.io import storage
from datamodules.shards.format.checksums import VerifiedMember, require_intact
from datamodules.shards.format.index import Checksums, Members
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.tars import NPY_HEADER_BYTES, Tar

# Source bytes keep their container, so a video member is whichever is none of these.
_OTHER_MEMBERS = ("json", ".npy", "txt")
_VERIFIED_AT_ONCE = 2**22
_ALL_BUT_SIGN, _EXPONENT = np.array(0x7FFF, np.uint16), 0x7C00


class StoredRecord:
    """`joined` finds the same key in the shards that these were extracted from; it is called only if needed."""

    def __init__(
        self,
        key: str,
        tar: Tar,
        members: Members,
        joined: Callable[[], StoredRecord] | None = None,
        sums: Checksums | None = None,
    ) -> None:
        self.key = key
        self.tar = tar
        self.members = members
        self._joined, self._sums = joined, sums

    @lazy
    def read(self) -> storage.Read:
        """The tar's bytes as they are. All other methods verify what they read, if the shard has checksums."""
        return self.tar.reader(self.members, self._sums)

    def verify(self) -> None:
        """Raise BadSample unless every byte of the record's own members is as it was written."""
        for extension, (offset, size) in self.members.items() if self._sums else ():
            read = self._reader_of(extension)
            for start in range(0, size, _VERIFIED_AT_ONCE):
                read(offset + start, min(_VERIFIED_AT_ONCE, size - start))

    def _reader_of(self, extension: str) -> storage.Read:
        if self._sums is None:
            return self.read
        return VerifiedMember(self.read, extension, self.members[extension], self._sums[extension]).read

    def _whole(self, extension: str) -> bytes:
        content = self.read(*self.members[extension])
        return content if self._sums is None else require_intact(content, extension, self._sums[extension][0])

    @lazy
    def record(self) -> Record:
        return Record.from_json(self._whole("json"))

    @lazy
    def outline(self) -> Outline:
        """The `captions` and `duration` of `record`, without the cost of building it all."""
        made = self.__dict__.get("record") or self.__dict__.get("checked_outline")
        return made or skim(self._whole("json"), Skimmed)

    @lazy
    def checked_outline(self) -> Outline:
        """The same for a caller that uses many captions. It raises BadSample whenever `record` would."""
        return self.__dict__.get("record") or parse_narration(self._whole("json")) or self.record

    @property
    def captions(self) -> tuple[Caption, ...]:
        """Those of `record`, at no risk of opening the video."""
        return self.record.captions

    def alone(self) -> Self:
        """With only its own members, and small enough to send to another process."""
        return type(self)(self.key, self.tar, self.members, None, self._sums)

    def video_file(self) -> BinaryIO:
        for extension, (offset, size) in self.members.items():
            if not extension.endswith(_OTHER_MEMBERS):
                return cast(BinaryIO, storage.RangeFile(self._reader_of(extension), offset, size))
        if self._joined is None:
            raise BadSample("it has no video member")
        return self._joined().video_file()

    def features(self, stream: str) -> FeatureRows:
        if member := self.members.get(extension := f"{stream}.npy"):
            if self._sums is None:
                return FeatureRows(self.read, *member)
            return FeatureRows(VerifiedMember(self.read, extension, member, self._sums[extension]).view, *member)
        if self._joined is None:
            raise BadSample(f"it has no {stream} features")
        return self._joined().features(stream)

    def rows(self, stream: str, extractor: Extractor) -> FeatureRows:
        """A stream's array, which must have the shape that its extractor gives."""
        rows = self.features(stream)
        if rows.shape[-1] != extractor.stored_width:
            raise BadSample(f"its {stream} {extractor.kind} are {rows.shape[-1]} wide, not {extractor.stored_width}")
        if len(rows.shape) != (3 if extractor.kind == "regions" else 2) or 0 in rows.shape:
            raise BadSample(f"its {stream} {extractor.kind} have the shape {rows.shape}")
        return rows

    def texts(self, stream: str) -> list[Caption]:
        if f"{stream}.json" in self.members:
            return _parse_texts(self._whole(f"{stream}.json"), stream)
        if self._joined is None:
            raise BadSample(f"it has no {stream} texts")
        return self._joined().texts(stream)


class FeatureRows:
    """A stored fp16 array whose first axis is time."""

    def __init__(self, read: Callable[[int, int], bytes | memoryview], offset: int, size: int) -> None:
        self._read_bytes = read
        header_size, self.shape = _parse_header(bytes(read(offset, min(size, NPY_HEADER_BYTES))))
        self._start = offset + header_size
        self._row_bytes = 2 * math.prod(self.shape[1:])
        if not self.shape[0] or header_size + self.shape[0] * self._row_bytes != size:
            raise BadSample(f"its features of shape {self.shape} do not fill their {size} bytes")

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, first: int, stop: int) -> np.ndarray:
        return self._read(first, (stop - first, *self.shape[1:]))

    def read_leading(self, row: int, most: int) -> np.ndarray:
        """`self.read(row, row + 1)[0, :most]`, without fetching the rest."""
        return self._read(row, (min(most, self.shape[1]), *self.shape[2:]))

    def _read(self, row: int, shape: tuple[int, ...]) -> np.ndarray:
        data = self._read_bytes(self._start + row * self._row_bytes, 2 * math.prod(shape))
        # All exponent bits set marks infinity or NaN; np.isfinite is many times slower on fp16.
        magnitudes = np.frombuffer(data, np.uint16) & _ALL_BUT_SIGN
        if magnitudes.item(magnitudes.argmax()) >= _EXPONENT:  # `max` takes longer to call than to compute.
            raise BadSample("its features hold values that are not finite")
        return np.ndarray(shape, np.float16, data)


def _parse_texts(stored: bytes, stream: str) -> list[Caption]:
    try:
        texts = [Caption(row["text"], float(row["start"]), float(row["end"])) for row in parse_json(stored)]
    except (ValueError, KeyError, TypeError) as error:
        raise BadSample(f"its {stream} texts are damaged ({error!r})") from error
    if not all(isinstance(text.text, str) for text in texts):
        raise BadSample(f"its {stream} texts hold something other than text")
    return texts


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
