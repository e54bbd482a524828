"""Waiting out a store's outage, and telling one from a failure that waiting cannot mend."""

import errno
import os
import time

from datamodules.errors import StorageOutage

DEFAULT_SECONDS = 900.0
SECONDS_VARIABLE = "VIDLANG_OUTAGE_SECONDS"
"""In the environment, so that worker processes wait as long as their job does."""

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 15.0
_LONGEST_ATTEMPT_SECONDS = 150.0
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM}


def outage_seconds() -> float:
    return float(os.environ.get(SECONDS_VARIABLE, DEFAULT_SECONDS))


def may_pass(error: BaseException) -> bool:
    """False for a full disk or a refusal."""
    return not isinstance(error, PermissionError) and getattr(error, "errno", None) not in _LASTING


class Patience:
    """The pauses between the attempts at one read or write. Make it before the first."""

    def __init__(self, what: str, seconds: float | None = None) -> None:
        """`what` completes "could not ...", as in "read s3://bucket/shard.tar"."""
        self._what, self._seconds = what, outage_seconds() if seconds is None else seconds
        self._waited, self._pause, self._since = 0.0, _FIRST_PAUSE_SECONDS, time.monotonic()

    def next_pause(self, failure: object) -> float:
        """Seconds to sleep before the next attempt. Raises StorageOutage once the time is spent."""
        now = time.monotonic()
        # Capped, so that the hours for which a job was suspended are not taken for the store's.
        self._waited += min(now - self._since, self._pause + _LONGEST_ATTEMPT_SECONDS)
        self._since = now
        if self._waited >= self._seconds:
            raise StorageOutage(f"could not {self._what} for {self._waited:.0f} seconds: {failure}")
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return min(self._pause, self._seconds - self._waited)
