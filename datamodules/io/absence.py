"""Telling a source that is away, which a later attempt can read, from one that is bad."""

import errno

from datamodules.core.errors import StorageError

_OF_STORAGE = {errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.ENODEV, errno.ENXIO}
_OF_STORAGE |= {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ECONNABORTED, errno.ECONNRESET}


def is_failure_of_storage(error: BaseException | None) -> bool:
    return _number_of(error) in _OF_STORAGE


def is_away(error: BaseException | None) -> bool:
    """For a file that is known to have been there."""
    return _number_of(error) in (errno.ENOENT, errno.ENOTDIR, *_OF_STORAGE)


def _number_of(error: BaseException | None) -> int | None:
    # FFmpeg has subclasses with the same numbers, which it also uses for damaged content.
    return error.errno if isinstance(error, OSError) and type(error).__module__ == "builtins" else None


def source_away(source: object, reason: object, more: str = "") -> StorageError:
    return StorageError(
        f"could not read {source} ({getattr(reason, 'strerror', None) or reason}), as when a mount drops. "
        f"Finished shards are kept; once it is back, the same command goes on{more}"
    )
