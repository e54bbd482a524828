"""How a decoding process shows its parent that it is getting on.

A deadline on a whole video would have to allow hours. One on each frame can be a minute.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat(ctypes.Structure):
    """Lies in shared memory, so that the parent can read it while native code holds the worker's GIL."""

    _fields_ = (("beats", ctypes.c_uint64), ("waits", ctypes.c_int))


_own = Heartbeat()


def report_to(heartbeat: Heartbeat) -> None:
    global _own
    _own = heartbeat


def beat() -> None:
    _own.beats += 1


@contextmanager
def waiting_for_storage() -> Iterator[None]:
    """Stops the deadline's clock: slow storage says nothing about the record being read."""
    _own.waits += 1
    try:
        yield
    finally:
        _own.waits -= 1
