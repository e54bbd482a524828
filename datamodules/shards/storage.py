"""Byte-range reads from a local path or an fsspec URL."""

from __future__ import annotations

import io
import os
import posixpath
import time
from pathlib import Path
from typing import TYPE_CHECKING

import fsspec

from datamodules.errors import BadSample, StorageError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

RETRY_DELAYS_SECONDS = (0.1, 0.5, 2.0, 8.0)


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    location = location.removeprefix("file://")
    return location.rstrip("/") if is_remote(location) else str(Path(location).expanduser().resolve())


def join(folder: str, name: str) -> str:
    """`name` inside `folder`, unless it is a whole path or URL itself."""
    if is_remote(name):
        return name
    scheme, separator, path = folder.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(path, name))


def exists(location: str) -> bool:
    filesystem, path = fsspec.url_to_fs(location)
    return filesystem.exists(path)


def size_of(location: str) -> int:
    filesystem, path = fsspec.url_to_fs(location)
    return filesystem.size(path)


def read_file(location: str) -> bytes:
    """A whole small file. Raises FileNotFoundError at once if there is none."""
    return _read_with_retries(location, 0, None)


def read_range(location: str, start: int, size: int) -> bytes:
    return _read_with_retries(location, start, size) if size else b""


def _read_with_retries(location: str, start: int, size: int | None) -> bytes:
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return _read(location, start, size)
        except (BadSample, ImportError):
            raise
        except Exception as error:  # Each fsspec backend raises its own client's errors.
            if size is None and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise FileNotFoundError(location) from error
            delay = next(delays, None)
            if delay is None:
                attempts = len(RETRY_DELAYS_SECONDS) + 1
                raise StorageError(f"could not read {location} in {attempts} attempts: {error!r}") from error
            time.sleep(delay)


def _read(location: str, start: int, size: int | None) -> bytes:
    if is_remote(location):
        filesystem, path = fsspec.url_to_fs(location)
        data = filesystem.cat_file(path) if size is None else filesystem.cat_file(path, start, start + size)
    else:
        with Path(location).open("rb", buffering=0) as file:
            data = file.readall() if size is None else os.pread(file.fileno(), size, start)
    if size is None or len(data) == size:
        return data
    if size_of(location) < start + size:
        raise BadSample(f"{posixpath.basename(location)} is truncated before the end of this record")
    raise OSError(f"asked for {size} bytes and got {len(data)}; the server must honour byte ranges")


class RangeFile(io.RawIOBase):
    """One tar member as a seekable file, so that a decoder fetches only the bytes it needs."""

    def __init__(self, location: str, start: int, size: int) -> None:
        self._location, self._start, self._size = location, start, size
        self._cursor = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._cursor, os.SEEK_END: self._size}[whence]
        self._cursor = max(0, origin + offset)
        return self._cursor

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._cursor)
        wanted = left if size is None or size < 0 else min(size, left)
        data = read_range(self._location, self._start + self._cursor, wanted)
        self._cursor += len(data)
        return data

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
