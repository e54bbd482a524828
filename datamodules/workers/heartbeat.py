"""How a decoding process shows its parent that it is getting on, and with which record.

A deadline on a whole video would have to allow hours. One on each frame can be seconds.

To hide a remote store's latency, a process works on many records at once, in threads that take turns. A thread gives
up its turn only to wait for storage. So nothing that it calls need be thread-safe, and a hang has one suspect.
"""

import ctypes
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from datamodules.core.errors import BadSample


class Heartbeat(ctypes.Structure):
    """Lies in shared memory, so that the parent can read it while native code holds the worker's GIL."""

    _fields_ = (("beats", ctypes.c_uint64), ("waits", ctypes.c_int), ("suspect", ctypes.c_uint64))


class _ThreadState(threading.local):
    has_turn: bool | None = None
    """None in a thread that has never taken one."""


_own = Heartbeat()
_convicted: Mapping[int, str] = {}
_turn = threading.Lock()
_thread = _ThreadState()


def report_to(heartbeat: Heartbeat, convicted: Mapping[int, str] | None = None) -> None:
    """`convicted` has the reason for each suspect that cost an earlier process its life."""
    global _own, _convicted
    _own, _convicted = heartbeat, convicted or {}


def beat() -> None:
    _own.beats += 1


# These two are classes because every record enters them, and a generator takes three times as long.
class suspected:
    """Take the blame for a hang or a crash. `number` is above zero, and the same in a process that starts over."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __enter__(self) -> None:
        if self._number in _convicted:
            raise BadSample(_convicted[self._number])
        beat()
        _own.suspect = self._number

    def __exit__(self, *error: object) -> None:
        _own.suspect = 0


class waiting_for_storage:
    """Stops the deadline's clock: slow storage says nothing about the record being read."""

    def __enter__(self) -> None:
        # A thread that works in the background says nothing about the record whose turn it is.
        has_turn = _thread.has_turn
        self._counts = threading.get_ident() == threading.main_thread().ident if has_turn is None else has_turn
        _own.waits += self._counts

    def __exit__(self, *error: object) -> None:
        _own.waits -= self._counts


@contextmanager
def taking_turn() -> Iterator[None]:
    with _turn:
        _thread.has_turn = True
        try:
            yield
        finally:
            _thread.has_turn = False


@contextmanager
def giving_way() -> Iterator[None]:
    """Let another thread have the turn during a long wait."""
    if not _thread.has_turn:
        yield
        return
    held = _own.suspect, _own.waits
    _own.suspect = _own.waits = 0
    _thread.has_turn = False
    _turn.release()
    try:
        yield
    finally:
        _turn.acquire()
        _thread.has_turn = True
        _own.suspect, _own.waits = held
        beat()


class Silence:
    """The parent's side: for how long a process has neither beaten nor waited."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat, self._beats, self._seconds = heartbeat, heartbeat.beats, 0.0

    def after(self, seconds: float) -> float:
        if self._heartbeat.beats != self._beats:
            self._beats, self._seconds = self._heartbeat.beats, 0.0
        elif not self._heartbeat.waits:
            self._seconds += seconds
        return self._seconds
