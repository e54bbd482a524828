"""Reads from a local path or an fsspec URL, with timeouts and retries."""

from __future__ import annotations

import io
import os
import posixpath
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import fsspec

from datamodules.errors import BadSample, StorageError, UserError, VidlangError
from datamodules.heartbeat import giving_way, waiting_for_storage

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")
Read = Callable[[int, int], bytes]
"""Gives the bytes of a tar at an offset, of exactly a size."""

RETRY_DELAYS_SECONDS = (0.1, 0.5, 2.0, 8.0, 20.0, 30.0, 60.0)
TIMEOUT_SECONDS = 15.0
_BRIEF_RETRIES = 4
_LISTING_TIMEOUTS = 10
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "mtime", "created")
_PIPE_ADVICE = "fetch whole tars instead, as in 'pipe:curl -fsS URL/shard-{000000..000009}.tar'"


def is_remote(location: str) -> bool:
    return "://" in location


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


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
    filesystem, path = _filesystem_of(location)
    return filesystem.exists(path)


class Stat(NamedTuple):
    size: int
    version: str
    """Changes with the content, as far as the store tells."""


def stat(location: str) -> Stat:
    """Raises FileNotFoundError at once if there is no such file."""
    if not is_remote(location):
        found = os.stat(location)  # noqa: PTH116 (a Path takes longer than the call, and a set can have 100,000 tars)
        return Stat(found.st_size, str(found.st_mtime_ns))
    return _stat_of(with_retries(location, partial(_call, "info", location)), location)


def list_folder(location: str) -> dict[str, Stat]:
    """The files in a folder on disk or in an object store, by name."""
    listing = with_retries(location, lambda timeout: _call("ls", location, _LISTING_TIMEOUTS * timeout, detail=True))
    return {posixpath.basename(f["name"]): _stat_of(f, location) for f in listing if f["type"] != "directory"}


def read_file(location: str) -> bytes:
    """A whole small file. Raises FileNotFoundError at once if there is none."""
    if is_remote(location):
        return with_retries(location, partial(_call, "cat_file", location))
    return with_retries(location, lambda _: Path(location).read_bytes())


def read_range(location: str, start: int, size: int) -> bytes:
    return with_retries(location, partial(_read_range, location, start, size), must_exist=True) if size else b""


def with_retries(location: str, attempt: Callable[[float], T], must_exist: bool = False) -> T:
    """Call `attempt` with a timeout in seconds, which grows with each try.

    A file that `must_exist` is part of a run under way, and is worth more patience than a path that was just typed.
    """
    delays = RETRY_DELAYS_SECONDS if must_exist else RETRY_DELAYS_SECONDS[:_BRIEF_RETRIES]
    with waiting_for_storage():
        for number in range(len(delays) + 1):
            try:
                return attempt(TIMEOUT_SECONDS * (1 + number))
            except (BadSample, VidlangError):
                raise
            except Exception as error:  # Each fsspec backend raises its own client's errors.
                if not must_exist and _is_missing(error, location):
                    raise FileNotFoundError(location) from error
                failure = error.__cause__ or error
            if number < len(delays):
                with giving_way():
                    time.sleep(delays[number])
    raise StorageError(f"could not read {location} in {len(delays) + 1} attempts: {failure!r}") from failure


def _is_missing(error: Exception, location: str) -> bool:
    if is_web(location) and error.__cause__:  # fsspec calls any failure to get a URL's size a missing file.
        return getattr(error.__cause__, "status", None) == HTTPStatus.NOT_FOUND
    return isinstance(error, FileNotFoundError | NotADirectoryError)


def _filesystem_of(location: str) -> tuple[Any, str]:
    try:
        return fsspec.url_to_fs(location)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot open {location}: {error}") from error


def _call(method: str, location: str, timeout: float, **arguments: Any) -> Any:
    filesystem, path = _filesystem_of(location)
    filesystem.invalidate_cache()
    if filesystem.async_impl:  # HTTP, S3, GCS and Azure. The others cannot be interrupted.
        arguments["timeout"] = timeout
    with giving_way():
        return getattr(filesystem, method)(path, **arguments)


def _stat_of(details: dict[str, Any], location: str) -> Stat:
    if details["size"] is None:
        raise UserError(f"the server gives no size for {location}; {_PIPE_ADVICE}")
    return Stat(details["size"], next((str(details[key]) for key in _VERSION_KEYS if key in details), ""))


def _read_range(location: str, start: int, size: int, timeout: float) -> bytes:
    if is_remote(location):
        data = _call("cat_file", location, timeout, start=start, end=start + size)
    else:
        with open(location, "rb", buffering=0) as file:  # noqa: PTH123
            data = os.pread(file.fileno(), size, start)
    if len(data) == size:
        return data
    if len(data) > size:
        raise UserError(f"the server of {location} does not serve byte ranges; {_PIPE_ADVICE}")
    if stat(location).size < start + size:
        raise BadSample(f"{posixpath.basename(location)} is truncated before the end of this record")
    raise OSError(f"asked for {size} bytes and got {len(data)}")


class RangeFile(io.RawIOBase):
    """One tar member as a seekable file, so that a decoder fetches only the bytes it needs."""

    def __init__(self, read: Read, start: int, size: int) -> None:
        self._read, self._start, self._size = read, start, size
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
        data = self._read(self._start + self._cursor, wanted) if wanted else b""
        self._cursor += len(data)
        return data

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
