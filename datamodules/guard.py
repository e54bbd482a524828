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

from datamodules.errors import VidlangError
from datamodules.heartbeat import Heartbeat, Silence, report_to
from datamodules.parallel import ATTEMPTS, TICK_SECONDS, crash_reason, die_with_parent, hang_reason
from datamodules.parcels import Wrapper, wrap


def guarded(items_from: Callable[[int], Iterator[Any]], count: int, deadline: float) -> Iterator[int]:
    """A parcel's descriptor for each of `count` items. `items_from(n)` gives them all but the first n.

    An exception comes as an item. Work that was `suspected` when a child was lost raises BadSample in the next.
    """
    done = 0
    convicted: dict[int, str] = {}
    crashes: Counter[tuple[int, int]] = Counter()
    while done < count:
        with closing(_Child(items_from, done, convicted)) as child:
            while done < count and (parcel := child.next_parcel(deadline)) is not None:
                done += 1
                yield parcel
        suspect = child.heartbeat.suspect
        if child.hung:
            convicted[suspect] = hang_reason(deadline)  # Without a second try, for which every rank would wait.
        elif done < count:
            place = suspect, 0 if suspect else done
            crashes[place] += 1
            if crashes[place] >= ATTEMPTS and suspect:
                convicted[suspect] = crash_reason(child.status)
            elif crashes[place] >= ATTEMPTS:
                advice = "if memory ran out, lower trainer.workers or groups_per_pass"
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

    def next_parcel(self, deadline: float) -> int | None:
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
                parcel = wrapper.wrap(next(items))
            except VidlangError as error:
                parcel = wrap(error)
            except Exception:
                parcel = wrap(RuntimeError(f"in a loader process:\n{traceback.format_exc()}"))
            if not parent.recv(1):
                break
            socket.send_fds(parent, [b"!"], [parcel])
            os.close(parcel)
    finally:
        os._exit(1)
