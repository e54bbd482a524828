"""A loader worker's real work runs in a child, which is killed and started again if a record hangs or crashes it.

The worker only watches, so the trainer never loses a process and never forks in the middle of a stage.
"""

import ctypes
import mmap
import os
import select
import signal
import socket
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NoReturn

from datamodules.core.errors import VidlangError
from datamodules.workers.heartbeat import Heartbeat, Silence, report_to
from datamodules.workers.parallel import ATTEMPTS, TICK_SECONDS, crash_reason, die_with_parent, hang_reason
from datamodules.workers.shared_memory import Wrapper, wrap


def guarded(items_from: Callable[[int], Iterator[Any]], count: int, deadline: float) -> Iterator[int]:
    """The descriptor of a shared-memory file for each of `count` items. `items_from(n)` gives them all but the first n.

    An exception comes as an item. Work that was `suspected` when a child was lost raises BadSample in the next.
    """
    done = 0
    convicted: dict[int, str] = {}
    crashes: Counter[tuple[int, int]] = Counter()
    while done < count:
        with closing(_Child(items_from, done, convicted)) as child:
            while done < count and (descriptor := child.next_descriptor(deadline)) is not None:
                done += 1
                yield descriptor
        suspect = child.heartbeat.suspect
        if child.hung:
            convicted[suspect] = hang_reason(deadline)  # Without a second try, for which every rank would wait.
        elif done < count:
            place = suspect, 0 if suspect else done
            crashes[place] += 1
            if crashes[place] >= ATTEMPTS and suspect:
                convicted[suspect] = crash_reason(child.status)
            elif crashes[place] >= ATTEMPTS:
                advice = "if memory ran out, lower trainer.workers or groups_per_micro_batch"
                yield wrap(VidlangError(f"a loader process keeps dying (status {child.status}); {advice}"))
                return


class _Child:
    def __init__(self, items_from: Callable[[int], Iterator[Any]], first: int, convicted: dict[int, str]) -> None:
        self.heartbeat = Heartbeat.from_buffer(mmap.mmap(-1, ctypes.sizeof(Heartbeat)))
        self.hung, self.status = False, 0
        # Each message arrives whole or not at all, so no kill leaves a reader waiting for the rest.
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._pid = os.fork()  # A loader worker is a daemon, to which multiprocessing allows no children.
        if not self._pid:
            self._socket.close()
            report_to(self.heartbeat, convicted)
            _serve(items_from(first), theirs)
        theirs.close()

    def next_descriptor(self, deadline: float) -> int | None:
        """None if the child has died or hangs."""
        silence, waiting = Silence(self.heartbeat), select.poll()
        waiting.register(self._socket, select.POLLIN)
        with suppress(ConnectionError):
            self._socket.send(b"?")
            while True:
                started = time.monotonic()
                if waiting.poll(1000 * TICK_SECONDS):
                    return next(iter(socket.recv_fds(self._socket, 1, 1)[1]), None)
                # Capped, so that the time for which a job was suspended counts against no video.
                waited = min(time.monotonic() - started, TICK_SECONDS)
                if silence.after(waited if self.heartbeat.suspect else 0) > deadline:
                    self.hung = True
                    break
        return None

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        self.status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self._socket.close()


def _serve(items: Iterator[Any], parent: socket.socket) -> NoReturn:
    try:
        die_with_parent()
        wrapper = Wrapper()
        while True:
            # Made before it is asked for, so that no time is lost while the last one is passed on.
            try:
                descriptor = wrapper.wrap(next(items))
            except VidlangError as error:
                descriptor = wrap(error)
            except Exception:
                descriptor = wrap(RuntimeError(f"in a loader process:\n{traceback.format_exc()}"))
            if not parent.recv(1):
                break
            socket.send_fds(parent, [b"!"], [descriptor])
            os.close(descriptor)
    finally:
        os._exit(1)
