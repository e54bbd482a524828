"""Files at a local path or an fsspec URL, with timeouts, and with retries that outlast an outage."""

from __future__ import annotations

import io
import os
import posixpath
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from datamodules.core.errors import BadSample, UserError
from datamodules.io import clients
from datamodules.io.clients import is_web
from datamodules.io.outages import patiently as patiently
from datamodules.io.outages import retrying

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")
Read = Callable[[int, int], bytes]
"""Gives the bytes of a tar at an offset, of exactly a size."""

TIMEOUT_SECONDS = 15.0
_MOST_TIMEOUTS = 8
_LISTING_TIMEOUTS = 10
_VERSION_KEYS = ("ETag", "etag", "blob_id", "xet_hash", "Last-Modified", "mtime", "created")
_BUCKET_SCHEMES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"}
_VERBS = {"ls": "list", "find": "list", "rm": "remove", "rm_file": "remove", "mv": "move", "pipe_file": "write"}
_PIPE_ADVICE = "fetch whole tars instead, as in 'pipe:curl -fsS URL/shard-{000000..000009}.tar'"


def is_remote(location: str) -> bool:
    return "://" in location


def has_folders(location: str) -> bool:
    """An object store has only names, and asking it for a folder may create a bucket."""
    return _BUCKET_SCHEMES.isdisjoint(location.partition("://")[0].split("::"))


def split_query(location: str) -> tuple[str, str]:
    """A web URL's query comes with its question mark. Elsewhere that is part of a name."""
    path, mark, query = location.partition("?") if is_web(location) else (location, "", "")
    return path, mark + query


def absolute(location: str) -> str:
    location, query = split_query(location.removeprefix("file://"))
    return location.rstrip("/") + query if is_remote(location) else str(Path(location).expanduser().resolve())


def join(folder: str, name: str) -> str:
    """`name` inside `folder`, unless it is a whole path or URL itself. It gets the folder's signature."""
    if is_remote(name):
        return name
    folder, query = split_query(folder)
    scheme, separator, path = folder.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(path, name)) + query


def exists(location: str) -> bool:
    """False only if the store says so. fsspec's own answer is False during an outage too."""
    try:
        call("info", location)
    except FileNotFoundError:
        return False
    return True


def call(method: str, location: str, *arguments: Any, **options: Any) -> Any:
    """Any method of the fsspec file system at `location`, on a fresh view of it, with a timeout and retries.

    It must be safe to repeat: an attempt that failed may have taken effect.
    """
    if method == "exists":
        return exists(location)
    timeouts = _LISTING_TIMEOUTS if method in ("ls", "find", "rm") else 1
    return with_retries(
        location,
        lambda timeout: clients.call(method, location, timeouts * timeout, *arguments, **options),
        verb=_VERBS.get(method, "reach"),
    )


def make_folder(location: str) -> None:
    """Make sure that files can be written in this folder. A bucket is never created."""

    def attempt(timeout: float) -> None:
        if not is_remote(location):
            Path(location).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=location).close()
            return
        if has_folders(location):
            clients.call("makedirs", location, timeout, exist_ok=True)
        # A policy may allow writing under a prefix, and nothing that would tell whether its bucket exists.
        clients.call("pipe_file", probe, timeout, b"probe")
        clients.call("rm_file", probe, timeout)

    probe = join(location, f".probe-{secrets.token_hex(4)}")
    try:
        with_retries(location, attempt, verb="write to")
    except (FileNotFoundError, FileExistsError) as error:
        cause = "its bucket or parent does not exist" if is_remote(location) else "a part of that path is no folder"
        raise UserError(f"cannot write to {location}: {cause}; correct it, or name another folder") from error


class Stat(NamedTuple):
    size: int
    version: str
    """Changes with the content, as far as the store tells."""


def stat(location: str, must_exist: bool = False, patient: bool = False) -> Stat:
    """Raises FileNotFoundError at once if there is no such file, unless it `must_exist`."""
    if not is_remote(location):
        with suppress(OSError):  # Preparing to retry takes longer than the call, and a set can have 100,000 tars.
            return _stat(location, 0)
    return with_retries(location, partial(_stat, location), must_exist, patient)


def list_folder(location: str, patient: bool = False) -> dict[str, Stat]:
    """The files in a folder on disk or in an object store, by name."""

    def attempt(timeout: float) -> list[dict[str, Any]]:
        return clients.call("ls", location, _LISTING_TIMEOUTS * timeout, detail=True)

    listing = with_retries(location, attempt, patient=patient, verb="list")
    return {posixpath.basename(f["name"]): _stat_of(f, location) for f in listing if f["type"] != "directory"}


def read_file(location: str, patient: bool = False) -> bytes:
    """A whole small file. Raises FileNotFoundError at once if there is none."""
    if is_remote(location):
        return with_retries(location, partial(clients.fetch, "cat_file", location), patient=patient)
    return with_retries(location, lambda _: Path(location).read_bytes(), patient=patient)


def read_range(location: str, start: int, size: int) -> bytes:
    return with_retries(location, partial(_read_range, location, start, size), must_exist=True) if size else b""


def with_retries(
    location: str, attempt: Callable[[float], T], must_exist: bool = False, patient: bool = False, verb: str = "read"
) -> T:
    """Call `attempt` with a timeout in seconds, which grows with each try.

    A path that was just typed gets a few seconds. The whole outage is waited for if the caller is `patient` because
    the store has answered before, or if the file `must_exist` because a job is reading it.
    """

    def numbered(number: int) -> T:
        return attempt(TIMEOUT_SECONDS * min(1 + number, _MOST_TIMEOUTS))

    return retrying(verb, location, numbered, must_exist, patient)


def _stat(location: str, timeout: float) -> Stat:
    if is_remote(location):
        return _stat_of(clients.fetch("info", location, timeout), location)
    found = os.stat(location)  # noqa: PTH116 (a Path takes longer than the call)
    return Stat(found.st_size, str(found.st_mtime_ns))


def _stat_of(details: dict[str, Any], location: str) -> Stat:
    if details["size"] is None:
        raise UserError(f"the server gives no size for {location}; {_PIPE_ADVICE}")
    return Stat(details["size"], next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), ""))


def _read_range(location: str, start: int, size: int, timeout: float) -> bytes:
    if is_remote(location):
        data = clients.fetch("cat_file", location, timeout, start=start, end=start + size)
    else:
        with open(location, "rb", buffering=0) as file:  # noqa: PTH123
            data = os.pread(file.fileno(), size, start)
    if len(data) == size:
        return data
    if len(data) > size:
        raise UserError(f"the server of {location} does not serve byte ranges; {_PIPE_ADVICE}")
    if _stat(location, timeout).size < start + size:
        raise BadSample(f"{posixpath.basename(split_query(location)[0])} is truncated before the end of this record")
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
