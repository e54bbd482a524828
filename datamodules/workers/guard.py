"""A loader worker's real work runs in a child, which is killed and started again if a record hangs or crashes it.

The worker only watches, so the trainer never loses a process and never forks in the middle of a stage.
"""

import os
import socket
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from datamodules.core.errors import VidlangError
from datamodules.workers.child import ATTEMPTS, Child, crash_reason, hang_reason, listen
from datamodules.workers.shared_memory import Wrapper, wrap


def guarded(items_from: Callable[[int], Iterator[Any]], count: int, deadline: float) -> Iterator[int]:
    """The descriptor of a shared-memory file for each of `count` items. `items_from(n)` gives them all but the first n.

    An exception comes as an item. Work that was `suspected` when a child was lost raises BadSample in the next.
    """
    done = 0
    convicted: dict[int, str] = {}
    crashes: Counter[tuple[int, int]] = Counter()
    while done < count:
        # Each message arrives whole or not at all, so no kill leaves a reader waiting for the rest.
        child = Child(partial(_serve, items_from, done), socket.socketpair(type=socket.SOCK_SEQPACKET), convicted)
        hung = False
        try:
            while done < count and (descriptor := _next_descriptor(child, deadline)) is not None:
                done += 1
                yield descriptor
        except TimeoutError:
            hung = True
        finally:
            status = child.stop()
        suspect = child.heartbeat.suspect
        if hung:
            convicted[suspect] = hang_reason(deadline)  # Without a second try, for which every rank would wait.
        elif done < count:
            place = suspect, 0 if suspect else done
            crashes[place] += 1
            if crashes[place] >= ATTEMPTS and suspect:
                convicted[suspect] = crash_reason(status)
            elif crashes[place] >= ATTEMPTS:
                advice = "if memory ran out, lower trainer.workers or groups_per_micro_batch"
                yield wrap(VidlangError(f"a loader process keeps dying (status {status}); {advice}"))
                return


def _next_descriptor(child: Child[socket.socket], deadline: float) -> int | None:
    """None if the child has died. Raises TimeoutError if it hangs on a record."""
    child.restart_clock()
    with suppress(ConnectionError):
        child.channel.send(b"?")
        while True:
            answered, waited = listen([child])
            if answered:
                return next(iter(socket.recv_fds(child.channel, 1, 1)[1]), None)
            if child.hangs(waited if child.heartbeat.suspect else 0, deadline):
                raise TimeoutError
    return None


def _serve(items_from: Callable[[int], Iterator[Any]], first: int, parent: socket.socket) -> None:
    items, wrapper = items_from(first), Wrapper()
    while True:
        # Made before it is asked for, so that no time is lost while the last one is passed on.
        try:
            descriptor = wrapper.wrap(next(items))
        except VidlangError as error:
            descriptor = wrap(error)
        except Exception:
            descriptor = wrap(RuntimeError(f"in a loader process:\n{traceback.format_exc()}"))
        if not parent.recv(1):
            return
        socket.send_fds(parent, [b"!"], [descriptor])
        os.close(descriptor)
