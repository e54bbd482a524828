"""The bounded cache on a host's own disk, which all its processes share without a lock.

Pieces lie in buckets by their hash, and each bucket keeps to an equal share of the limit, so a write looks at few
files. Eviction is random: epochs cycle through the data, and the least recently used piece would be the next wanted.
"""

import hashlib
import math
import os
import random
import shutil
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from datamodules.core.errors import UserError

DEFAULT_GIGABYTES = 10
_BUCKETS = 1024
_CHECKSUM_BYTES = 4
_SPARE_DISK_BYTES = 2**30
_chance = random.SystemRandom()


def limit_bytes() -> int:
    text = os.environ.get("VIDLANG_CACHE_GB") or str(DEFAULT_GIGABYTES)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise UserError(f"VIDLANG_CACHE_GB is {text!r}; give a number of gigabytes, such as 50")


def folder() -> Path:
    return _private(os.environ.get("VIDLANG_CACHE") or f"{tempfile.gettempdir()}/vidlang-cache-{os.getuid()}")


@cache
def _private(location: str) -> Path:
    path = Path(location).expanduser()
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the cache {path} ({error.strerror}); name another in VIDLANG_CACHE") from error
    if "VIDLANG_CACHE" not in os.environ and path.lstat().st_uid != os.getuid():
        raise UserError(f"the cache {path} belongs to another user; name your own in VIDLANG_CACHE")
    return path


def name_for(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def load(name: str, size: int) -> bytes | None:
    """Nothing is synced to disk, so after a power cut only the checksum tells a good piece."""
    try:
        stored = _path(name, size).read_bytes()
    except OSError:
        return None
    return stored[:size] if stored[size:] == _checksum(stored[:size]) else None


def keep(name: str, content: bytes) -> None:
    """If there is room. A full or failing cache only costs time."""
    path, room = _path(name, len(content)), limit_bytes() // _BUCKETS - len(content) - _CHECKSUM_BYTES
    if room < 0:
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free < _SPARE_DISK_BYTES:
            return
        held = [other for other in os.listdir(path.parent) if other.rpartition("-")[2].isdecimal()]  # noqa: PTH208
        used = sum(map(_size_of, held))
        while used > room:
            evicted = held.pop(_chance.randrange(len(held)))
            (path.parent / evicted).unlink(missing_ok=True)
            used -= _size_of(evicted)
        path.write_bytes(content + _checksum(content))


def _path(name: str, size: int) -> Path:
    return folder() / f"pieces/{int(name, 16) % _BUCKETS}/{name}-{size + _CHECKSUM_BYTES}"


def _size_of(file_name: str) -> int:
    return int(file_name.rpartition("-")[2])


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
