"""Finding the records of a tar that another program wrote, from its headers alone."""

import posixpath
import tarfile
from collections import defaultdict
from typing import NamedTuple

from datamodules.core.errors import BadSample, UserError
from datamodules.core.limits import require_size
from datamodules.formats.common.videos import VIDEO_SUFFIXES
from datamodules.io import storage
from datamodules.media import PICTURE_EXTENSIONS
from datamodules.shards.format.index import Members
from datamodules.shards.format.writer import Problem, key_for

_VIDEO_EXTENSIONS = frozenset(suffix[1:] for suffix in VIDEO_SUFFIXES)
_TEXT_EXTENSIONS = ("txt", "json")
# A record's texts and the next one's header usually come in one read.
_LEAST_READ_BYTES, _MOST_READ_BYTES = 2**13, 2**23
_WORTH_A_REQUEST_BYTES = 2**18
"""To fetch this much in passing takes less time than to ask again for what lies behind it."""
_MOST_PADDING_BYTES = 2**20
"""More than this after the end marker is a hole of zeros, as an unfinished download leaves, or a second tar."""


class Scan(NamedTuple):
    records: dict[str, Members]
    left_out: list[Problem]
    fault: str | None
    """What is wrong with the tar as a whole. The records lie before that place."""


def scan(read: storage.Read, size: int, location: str) -> Scan:
    headers, fault = _headers(read, size, location)
    by_stem: defaultdict[str, defaultdict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    stem = ""
    for header in headers:
        name = posixpath.normpath(header.name)
        stem, extension = posixpath.splitext(name)
        # macOS adds a hidden file for each real one, and WebDataset keeps `__name__` for itself.
        if not posixpath.basename(name).startswith((".", "__")) and not name.startswith("__MACOSX/"):
            by_stem[stem][extension[1:].lower()].append((header.offset_data, header.size))

    records, reasons, used = {}, {}, set()
    if fault and stem in by_stem:
        reasons[stem] = f"it is the last record of a tar that {fault}"
    for stem, members in by_stem.items():
        media = [e for known in (_VIDEO_EXTENSIONS, PICTURE_EXTENSIONS) for e in members if e in known]
        if not media or stem in reasons:
            continue
        # WebDataset's key ends at the first dot, and other tars have dots in their ids. The nearer name wins.
        folder, name = posixpath.split(stem)
        owner = stem if any(e in members for e in _TEXT_EXTENSIONS) else posixpath.join(folder, name.partition(".")[0])
        beside: dict[str, list[tuple[int, int]]] = by_stem.get(owner, {})
        if owner != stem and any(e in _VIDEO_EXTENSIONS for e in beside):
            if media[0] in PICTURE_EXTENSIONS:
                used.add(stem)  # A video's thumbnail.
                continue
            beside = {}  # Those texts describe another video.
        spans = {media[0]: members[media[0]]} | {e: beside[e] for e in _TEXT_EXTENSIONS if e in beside}
        used |= {stem, owner}
        try:
            records[_key(stem)] = _checked(spans)
        except BadSample as error:
            reasons[stem] = str(error)
    for stem, members in by_stem.items():
        if stem not in used and stem.partition(".")[0] not in used:
            reasons.setdefault(stem, f"it has no video or picture, only .{' and .'.join(members)}")
    return Scan(records, [Problem(_key(stem), reason) for stem, reason in reasons.items()], fault)


def _key(stem: str) -> str:
    return key_for(stem.encode(errors="backslashreplace").decode())


def _checked(spans: dict[str, list[tuple[int, int]]]) -> Members:
    if len(spans) == 1:
        raise BadSample("it has no .txt or .json member to give its caption")
    for extension, found in spans.items():
        if len(found) > 1:
            raise BadSample(f"the tar has {len(found)} .{extension} members of this name")
        require_size(found[0][1])
    return {extension: found[0] for extension, found in spans.items()}


class _Window:
    """Reads further and further ahead while the members are small, and steps over large ones."""

    def __init__(self, read: storage.Read, size: int, longest_step: int) -> None:
        self._read, self._size, self._longest_step = read, size, longest_step
        self._start, self._content = 0, b""
        self._last = self._small_steps_since = 0

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset - self._last <= self._longest_step:
            self._small_steps_since = offset
        self._last = offset
        if not self._start <= offset <= self._start + len(self._content) - size:
            # Never more than the run of small members so far, which bounds what is fetched in vain.
            ahead = min(max(offset - self._small_steps_since, _LEAST_READ_BYTES), _MOST_READ_BYTES)
            self._start, self._content = offset, self._read(offset, min(max(size, ahead), self._size - offset))
        return self._content[offset - self._start : offset - self._start + size]


def _headers(read: storage.Read, size: int, location: str) -> tuple[list[tarfile.TarInfo], str | None]:
    is_remote = storage.is_remote(location) and not location.startswith("pipe:")
    file = storage.RangeFile(_Window(read, size, _WORTH_A_REQUEST_BYTES if is_remote else 0).read, 0, size)
    try:
        tar = tarfile.TarFile(fileobj=file)
    except tarfile.TarError as error:
        if file.seek(0) == 0 and file.read(2) == b"\x1f\x8b":
            raise UserError(f"{location} is compressed; unpack it, or read it as 'pipe:gunzip -c FILE'") from error
        return [], "is empty" if not size else "is not a tar"
    headers = []
    try:
        while (header := tar.next()) is not None:
            if header.isreg() and not header.issparse():
                headers.append(header)
    except tarfile.TarError:
        pass  # What follows the place where it stopped tells why.
    file.seek(tar.offset)
    # The library takes a cut or a damaged header for the end of the tar.
    if size - tar.offset < tarfile.BLOCKSIZE:
        return headers, f"is truncated at byte {size}"
    if size - tar.offset <= _MOST_PADDING_BYTES and not file.read().strip(b"\0"):
        return headers, None
    return headers, f"is damaged at byte {tar.offset}"
