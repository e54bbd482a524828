"""A forked process that decodes under its parent's watch. The loader's workers and `ordered_map` both run these."""

import ctypes
import gc
import mmap
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from datamodules.workers.heartbeat import Heartbeat, Silence, report_to

Channel = TypeVar("Channel", Connection, socket.socket)

TICK_SECONDS = 0.1
# The first loss may be the machine's doing, or that of an earlier file that spoilt the process's memory.
ATTEMPTS = 2
_PR_SET_PDEATHSIG = 1

# A child must never collect what it inherits: freeing its parent's decoder waits for ever for threads that a fork does
# not copy. Collecting would also touch, and so copy, every inherited object.
os.register_at_fork(after_in_child=gc.freeze)


class Child(Generic[Channel]):
    """Not a `multiprocessing.Process`, because a loader worker is a daemon, to which that allows no children."""

    def __init__(
        self,
        serve: Callable[[Channel], None],
        ends: tuple[Channel, Channel],
        convicted: Mapping[int, str] | None = None,
    ) -> None:
        """The parent keeps the first of `ends` as `channel`, and `serve` gets the second."""
        self.channel: Channel = ends[0]
        self.heartbeat = Heartbeat.from_buffer(mmap.mmap(-1, ctypes.sizeof(Heartbeat)))
        self.restart_clock()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()  # Or the child could print the same text again.
        self._pid = os.fork()
        if not self._pid:
            try:
                die_with_parent()
                self.channel.close()
                report_to(self.heartbeat, convicted)
                serve(ends[1])
            except (EOFError, ConnectionError):
                pass  # The parent has gone.
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        ends[1].close()

    def restart_clock(self) -> None:
        self._silence = Silence(self.heartbeat)

    def hangs(self, waited: float, deadline: float) -> bool:
        """Whether, with this wait, it has gone longer than `deadline` without a heartbeat."""
        return self._silence.after(waited) > deadline

    def stop(self) -> int:
        """The exit status: minus the signal's number if a signal ended it. Call it once."""
        os.kill(self._pid, signal.SIGKILL)
        self.channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def listen(children: Sequence[Child[Any]], timeout: float = TICK_SECONDS) -> tuple[list[Child[Any]], float]:
    """The children that have answered or died within `timeout`, and the seconds to charge to the others."""
    started = time.monotonic()
    ready = wait([child.channel for child in children], timeout)
    # Capped, so that the time for which a job was suspended counts against no video.
    return [child for child in children if child.channel in ready], min(time.monotonic() - started, timeout)


def die_with_parent() -> None:
    """Have Linux end this process when its parent dies, so that a killed job leaves nothing running."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def crash_reason(status: int) -> str:
    return f"its decoder crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"


def hang_reason(deadline: float) -> str:
    return f"its decoder hung, and was killed after {deadline:g} s without a frame"
