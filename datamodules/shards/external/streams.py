"""Tars as `webdataset` names them, compressed or not, each fetched and unpacked so that it can be read by byte range.

Its `tar_file_iterator` is not used. That takes a cut or damaged header for the end of the tar, and does not verify
gzip's checksum, so records would be lost or spoilt without a word.
"""

import bz2
import gzip
import lzma
import posixpath
import select
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.core.errors import UserError
from datamodules.core.redaction import without_secrets
from datamodules.io import hub, storage
from datamodules.io.failures import CommandFailed
from datamodules.shards import piped
from datamodules.shards.external.grouping import Member
from datamodules.shards.external.scanning import members_of
from datamodules.shards.naming import COMPRESSED_SUFFIXES, datasets_in, expand_braces
from datamodules.shards.tars import Tar

STANDARD_INPUT = "-"
_SUFFIXES = (".tar", *COMPRESSED_SUFFIXES)
_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_CHUNK_BYTES = 2**20
_RANGE_BYTES = 2**23
_CURL_REFUSED, _CURL_NO_HOST = 22, 6


class Stream(NamedTuple):
    location: str
    """An absolute path, a URL, a `pipe:` command or `-`."""
    label: str
    """What stored reports call it. It has no signature and no command, which can hold a token."""
    identity: str
    """The same when the URL is signed again, or the folder is mounted elsewhere."""


class Unpacked(NamedTuple):
    tar: Tar
    members: list[Member]
    fault: str | None
    """What is wrong with the tar as a whole. The members lie before that place."""


def streams_in(typed: str) -> list[Stream]:
    """The tars that the user's own words name. A name in a folder is never taken for a command or a pattern."""
    datasets = datasets_in(typed)
    if any(dataset.weight for dataset in datasets):
        raise UserError(f"{typed} has weights, which only training uses; prepare each dataset by itself")
    locations = [one for dataset in datasets for named in expand_braces(dataset.pattern) for one in _listed(named)]
    if len(set(locations)) < len(locations):
        raise UserError(f"{typed} names a tar twice; correct the pattern")
    return [_described(location, number) for number, location in enumerate(locations, 1)]


def _is_command(location: str) -> bool:
    return location == STANDARD_INPUT or location.startswith(piped.PREFIX)


def _listed(location: str) -> list[str]:
    if _is_command(location) or storage.is_web(location):
        return [location]
    location = storage.absolute(location)
    if storage.is_remote(location):
        if location.lower().endswith(_SUFFIXES) or _is_left_to_webdataset(location):
            return [location]
    elif Path(location).is_file():
        return [location]
    try:
        names = [name for name in storage.list_folder(location) if name.lower().endswith(_SUFFIXES) and name[0] != "."]
    except FileNotFoundError:
        raise UserError(f"{location} does not exist; correct the path or the pattern") from None
    if not names:
        raise UserError(f"{location} holds no {', '.join(_SUFFIXES)} file; name the folder that does, or the tars")
    return [storage.join(location, name) for name in sorted(names)]


def _described(location: str, number: int) -> Stream:
    if _is_command(location):
        return Stream(location, f"piped tar {number}", without_secrets(location))
    path, query = storage.split_query(location)
    label = posixpath.basename(without_secrets(path))
    if not storage.is_remote(location):
        return Stream(location, label, f"{label} {storage.stat(location).size}")
    if not path.lower().endswith(_SUFFIXES) and query.lower().endswith(_SUFFIXES):  # As in get?file=0.tar
        return Stream(location, f"{label}, tar {number}", location)
    return Stream(location, label, without_secrets(path))


def unpack(stream: Stream, folder: Path) -> Unpacked:
    """A plain local tar stays where it is. Any other replaces the one that was last put in `folder`."""
    fetched, plain = folder / "fetched", folder / "plain"
    for file in (fetched, plain):
        file.unlink(missing_ok=True)
    is_local = not (_is_command(stream.location) or storage.is_remote(stream.location))
    path = Path(stream.location) if is_local else _fetch(stream.location, fetched)
    start = storage.read_range(str(path), 0, min(5, storage.stat(str(path), must_exist=True).size))
    fault = None
    if unpacker := next((one for magic, one in _UNPACKERS.items() if start.startswith(magic)), None):
        fault = storage.with_retries(str(path), lambda _: _decompress(unpacker, path, plain), True, verb="unpack")
        fetched.unlink(missing_ok=True)
        path = plain
    tar = Tar(str(path))
    members, tar_fault = members_of(tar.reader({}), storage.stat(tar.location).size, tar.location)
    if tar_fault and not members and not fault and not is_local:  # Such as an error page. Nothing is settled for good.
        raise UserError(f"what {stream.location} gives {tar_fault}; check it, then run the command again")
    return Unpacked(tar, members, fault or tar_fault)


def _decompress(unpacker: Callable[[Path], Any], source: Path, target: Path) -> str | None:
    """The fault, if there is one. What lies before a cut is kept, but a wrong checksum does not say what is spoilt."""
    with target.open("wb") as plain, unpacker(source) as packed:
        try:
            while chunk := packed.read1(_CHUNK_BYTES):
                plain.write(chunk)
        except EOFError:
            return "is truncated"
        except (OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # The disk's fault, not the content's.
                raise
            plain.truncate(0)
            return f"cannot be unpacked ({error})"
    return None


def _fetch(location: str, target: Path) -> Path:
    def attempt(timeout: float) -> None:
        with target.open("wb") as file, closing(_chunks(location, timeout)) as chunks:
            file.writelines(chunks)

    try:
        if location == STANDARD_INPUT:  # It cannot be read twice.
            attempt(0)
        else:
            storage.with_retries(location, attempt)
    except FileNotFoundError:
        raise UserError(f"{location} is missing; correct the path or the pattern") from None
    return target


def _is_left_to_webdataset(location: str) -> bool:
    """Commands and the Hub are read as in training. The library would show a command's errors and the Hub's token."""
    from webdataset.gopen import gopen_schemes  # It imports torch.

    return location.partition("://")[0] in gopen_schemes and not location.startswith((piped.PREFIX, hub.PREFIX))


def _chunks(location: str, timeout: float) -> Generator[bytes, None, None]:
    from webdataset.gopen import gopen

    if location == STANDARD_INPUT:
        yield from iter(partial(gopen(location).read, _CHUNK_BYTES), b"")
    elif location.startswith(piped.PREFIX):
        yield from piped.output_of(location, timeout)
    elif _is_left_to_webdataset(location):
        try:
            pipe = gopen(location)
        except FileNotFoundError as error:
            raise UserError(f"reading {location} needs the program {error.filename}; install it") from None
        yield from _downloaded(pipe, location, timeout)
    else:
        size = storage.stat(location).size
        for start in range(0, size, _RANGE_BYTES):
            yield storage.read_range(location, start, min(_RANGE_BYTES, size - start))


def _downloaded(pipe: Any, location: str, timeout: float) -> Generator[bytes, None, None]:
    """What the downloader that `webdataset` started prints. The library would wait for ever for one that stalls."""
    with pipe.proc as process:
        try:
            while select.select([pipe.stream], [], [], timeout)[0]:
                if not (chunk := pipe.stream.read1(_CHUNK_BYTES)):
                    break
                yield chunk
            else:
                raise TimeoutError(f"nothing came for {timeout:g} s")
            status = process.wait(timeout)
        finally:
            process.kill()
    program = process.args[0]
    if program == "curl" and status in (_CURL_REFUSED, _CURL_NO_HOST):
        cause = "the server refused it or does not have it" if status == _CURL_REFUSED else "no such host is known"
        raise UserError(f"could not read {location}: {cause}; check the URL, and sign it again if it has expired")
    if status:
        raise CommandFailed(f"{program} exited with {status}")
