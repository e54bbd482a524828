"""The file that each of a job's processes is reading, in memory that forked workers share with their trainer.

A read from a hung mount never returns, so the trainer's timeout has no other way to name the file.
"""

import mmap
import os
from contextlib import suppress

_SLOTS, _SLOT_BYTES, _PID_BYTES = 256, 512, 4
_table = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)


class reading:
    """Two processes or threads may overwrite each other's note, which costs no more than a vaguer message."""

    def __init__(self, location: str) -> None:
        self._location = location

    def __enter__(self) -> None:
        pid = os.getpid()
        note = pid.to_bytes(_PID_BYTES) + os.fsencode(self._location)[: _SLOT_BYTES - _PID_BYTES - 1] + b"\0"
        self._start = start = pid % _SLOTS * _SLOT_BYTES
        _table[start : start + len(note)] = note

    def __exit__(self, *error: object) -> None:
        _table[self._start + _PID_BYTES] = 0


def files_being_read() -> list[str]:
    found = []
    for start in range(0, len(_table), _SLOT_BYTES):
        note = _table[start : start + _SLOT_BYTES]
        if location := note[_PID_BYTES:].partition(b"\0")[0]:
            with suppress(OSError):  # A worker that was killed leaves its note.
                os.kill(int.from_bytes(note[:_PID_BYTES]), 0)
                found.append(os.fsdecode(location))
    return found
