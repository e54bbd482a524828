"""Waiting out a store's outage, and telling one from a failure that waiting cannot mend."""

import ctypes
import logging
import math
import mmap
import os
import random
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from itertools import count
from typing import NoReturn, TypeVar

from datamodules.core.errors import BadSample, StorageOutage, UserError, VidlangError
from datamodules.core.redaction import without_secrets
from datamodules.io.failures import Failure, describe, failure_of, lasting_error
from datamodules.workers.heartbeat import giving_way, waiting_for_storage
from datamodules.workers.pending_reads import reading

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger("vidlang")

DEFAULT_SECONDS = 900.0
SECONDS_VARIABLE = "VIDLANG_OUTAGE_SECONDS"
"""In the environment, so that worker processes wait as long as their job does."""
BRIEF_SECONDS = 10.0
"""The patience with a path that was just typed, and with a refusal in the middle of a job."""

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _FEWEST_PAUSES = 0.1, 15.0, 60
_LONGEST_ATTEMPT_SECONDS = 150.0
_SILENT_SECONDS = 2.0

_chance = random.SystemRandom()
_patient: list[None] = []
_announced_until = ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))
"""Shared with forked workers, so that of all their threads only one reports an outage."""
_thread = threading.local()


def outage_seconds() -> float:
    text = os.environ.get(SECONDS_VARIABLE) or str(DEFAULT_SECONDS)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UserError(f"{SECONDS_VARIABLE} is {text!r}; give a number of seconds, such as 900")


def may_pass(error: BaseException) -> bool:
    """False for a full disk, a refusal, a missing bucket and any other mistake of the user's."""
    return not isinstance(error, UserError) and failure_of(error) not in (
        Failure.FULL,
        Failure.DENIED,
        Failure.NO_BUCKET,
    )


@contextmanager
def patiently() -> Iterator[None]:
    """For stores that have worked before. In all threads, an outage or an unknown host gets the whole wait.

    A file that a store says is missing or denied is still reported at once.
    """
    _patient.append(None)
    try:
        yield
    finally:
        _patient.pop()


class Patience:
    """The pauses between the attempts at one read or write. Make it before the first."""

    def __init__(self, what: str, seconds: float | None = None) -> None:
        """`what` completes "could not ...", as in "read s3://bucket/shard.tar"."""
        self.what, self.seconds = what, outage_seconds() if seconds is None else seconds
        self.waited, self._pause, self._since = 0.0, _FIRST_PAUSE_SECONDS, time.monotonic()

    def next_pause(self, failure: object) -> float:
        """Seconds to sleep before the next attempt. Raises StorageOutage once the time is spent."""
        now = time.monotonic()
        # Capped, so that the hours for which a job was suspended are not taken for the store's.
        self.waited += min(now - self._since, self._pause + _LONGEST_ATTEMPT_SECONDS)
        self._since = now
        if self.waited >= self.seconds:
            raise StorageOutage(f"could not {self.what} for {self.waited:.0f} seconds: {failure}")
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS, max(self.seconds, outage_seconds()) / _FEWEST_PAUSES)
        # Uneven, or a job's thousands of readers would come back to a recovering store all at once.
        return min(self._pause * _chance.uniform(0.5, 1), self.seconds - self.waited)


def retrying(
    verb: str, location: str, attempt: Callable[[int], T], must_exist: bool = False, patient: bool = False
) -> T:
    """Call `attempt` with the number of tries so far, until it succeeds or there is no hope.

    For a file that `must_exist`, being missing is an outage too, as when a mount has dropped.
    """
    patient = patient or must_exist or bool(_patient)
    brief = min(BRIEF_SECONDS, outage_seconds())
    patience = _Announcing(f"{verb} {location}", None if patient else brief)
    refused_since: float | None = None
    with waiting_for_storage(), reading(without_secrets(location)):
        for number in count():
            try:
                result = attempt(number)
                break
            except (BadSample, VidlangError, FileExistsError):
                raise
            except Exception as error:  # Each fsspec backend raises its own client's errors.
                failure = failure_of(error)
                if failure is not Failure.DENIED:
                    refused_since = None
                elif refused_since is None:
                    refused_since = patience.waited
                # Credentials that have worked may be in the middle of their renewal.
                renewing = must_exist and refused_since is not None and patience.waited - refused_since < brief / 2
                if not (renewing or _is_worth_waiting(failure, location, must_exist, patient)):
                    _give_up(failure, verb, location, error)
                cause = describe(error)
            patience.wait(cause)
    patience.end()
    return result


def _is_worth_waiting(failure: Failure, location: str, must_exist: bool, patient: bool) -> bool:
    if must_exist:
        return failure not in (Failure.DENIED, Failure.FULL)
    doubtful = failure is Failure.UNKNOWN_HOST or (failure is Failure.MISTAKEN and location.startswith("pipe:"))
    return failure is Failure.OUTAGE or (patient and doubtful)


def _give_up(failure: Failure, verb: str, location: str, error: Exception) -> NoReturn:
    shown = without_secrets(location)
    final = FileNotFoundError(shown) if failure is Failure.MISSING else lasting_error(failure, verb, location, error)
    raise final from (error if shown == location else None)  # A traceback would print the client's URL.


class _Announcing(Patience):
    _has_decided = _is_announcer = False

    def wait(self, cause: str) -> None:
        pause = self.next_pause(cause)
        if not self._has_decided and self.waited >= min(_SILENT_SECONDS, self.seconds / 4):
            self._has_decided, self._is_announcer = True, time.monotonic() > _announced_until.value
            if self._is_announcer:
                _announced_until.value = time.monotonic() + self.seconds - self.waited
                _say(logging.WARNING, f"cannot {self.what} ({cause}); waiting up to {self.seconds:g} seconds for it")
        with giving_way():
            if (stop := getattr(_thread, "stop", None)) is None:
                time.sleep(pause)
            elif stop.wait(pause):
                raise CancelledError

    def end(self) -> None:
        if self._is_announcer:
            _announced_until.value = 0
            _say(logging.INFO, f"the store is back after {self.waited:.0f} seconds")


def _say(level: int, message: str) -> None:
    log.log(level, without_secrets(message), extra={"from_any_rank": True})  # The others may see no outage.


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[tuple[T, R], None, None]:
    """Each item with its result, as they finish. After an error or Ctrl-C no thread goes on waiting for a store."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread, "stop", stop))
    try:
        futures = {pool.submit(function, item): item for item in items}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
