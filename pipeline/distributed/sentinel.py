"""A process that ends a rank whose watchdog cannot, because stuck native code holds the interpreter's lock.

The watchdog runs this file by its path, and writes a line with its time limit at every tick. A timer inside the rank
would not do: it could not tell a hang from the hours for which the job was suspended.
"""

import os
import select
import signal
import sys
import time
from pathlib import Path

DUMP_SIGNAL = signal.SIGURG
_TICK_SECONDS = 1.0
_HEAD_START_SECONDS = 5.0


def _is_suspended(pid: int) -> bool:
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] in "Tt"


def _watch(rank: int) -> None:
    limit, silent = float("inf"), 0.0
    while os.getppid() == rank:
        if select.select([sys.stdin], [], [], _TICK_SECONDS)[0]:
            if not (lines := os.read(sys.stdin.fileno(), 2**16).split()):
                return
            limit, silent = float(lines[-1]), 0.0
        elif not _is_suspended(rank):
            silent += _TICK_SECONDS
        if silent > limit + _HEAD_START_SECONDS:
            try:
                print(f"vidlang: timed out after {limit:g} seconds in native code", file=sys.stderr, flush=True)
                os.kill(rank, DUMP_SIGNAL)
                time.sleep(_TICK_SECONDS)
            finally:
                os.kill(rank, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
