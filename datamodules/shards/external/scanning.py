"""Finding the records of a tar that another program wrote, from its headers alone.

`webdataset` cannot do this part: it reads every byte, and does not tell where a member lies.
"""

import tarfile

from datamodules.core.errors import UserError
from datamodules.io import storage
from datamodules.shards.external.grouping import Groups, Member, group

# A record's texts and the next one's header usually come in one read.
_LEAST_READ_BYTES, _MOST_READ_BYTES = 2**13, 2**23
_WORTH_A_REQUEST_BYTES = 2**18
"""To fetch this much in passing takes less time than to ask again for what lies behind it."""
_MOST_PADDING_BYTES = 2**20
"""More than this after the end marker is a hole of zeros, as an unfinished download leaves, or a second tar."""
_SPARSE = "is stored as a sparse file, which cannot be read in place; write the tar again without --sparse"
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")


def scan(read: storage.Read, size: int, location: str) -> Groups:
    return group(*members_of(read, size, location))


def members_of(read: storage.Read, size: int, location: str) -> tuple[list[Member], str | None]:
    """The files in a tar, and the fault that ends it early, if there is one."""
    headers, fault = _headers(read, size, location)
    return [Member(h.name, (h.offset_data, h.size), _SPARSE if h.issparse() else None) for h in headers], fault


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
        if file.seek(0) == 0 and file.read(5).startswith(_COMPRESSED):
            raise UserError(
                f"{location} is compressed; unpack it, or convert it with `vidlang prepare webdataset`"
            ) from error
        return [], "is empty" if not size else "is not a tar"
    headers = []
    try:
        while (header := tar.next()) is not None:
            if header.isreg():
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
