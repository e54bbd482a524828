"""What asks a job to save and stop: a signal, or the end of its log."""

from __future__ import annotations

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STANDARD_OUTPUT, STANDARD_ERROR = 1, 2
STOPPED_STATUS = os.EX_TEMPFAIL
_sigterm_handlers: list[Callable[[int, object], None]] = []


def stop_signals() -> set[signal.Signals]:
    """Without SIGHUP under `nohup`."""
    hang_up = set() if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else {signal.SIGHUP}
    return {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hang_up}


@contextmanager
def noting_signals(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` in place of what these signals would do. Off the main thread, Python allows no handlers."""

    def handle(number: int, frame: object) -> None:
        note()
        release_closed_streams()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C does not wait.

    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else set()
    previous = {number: signal.signal(number, handle) for number in numbers}
    # A launcher may hold these back until now, so that one sent during start-up is not fatal.
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    if numbers:
        _sigterm_handlers.append(handle)
    try:
        yield
    finally:
        if numbers:
            _sigterm_handlers.remove(handle)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in previous.items():
            signal.signal(number, handler)


def reclaim_sigterm() -> None:
    """Inside `noting_signals`, take SIGTERM back from a Trainer.

    Its handler starts a collective, which hangs the job unless every rank got the signal at the same point.
    """
    if _sigterm_handlers and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _sigterm_handlers[-1])


def release_closed_streams() -> list[int]:
    """Send to /dev/null what would go to a pipe or a terminal that has gone, so that printing cannot fail."""
    streams = select.poll()
    for descriptor in (STANDARD_OUTPUT, STANDARD_ERROR):
        streams.register(descriptor, 0)
    closed = [descriptor for descriptor, events in streams.poll(0) if events & (select.POLLERR | select.POLLHUP)]
    for descriptor in closed:
        os.dup2(nowhere := os.open(os.devnull, os.O_WRONLY), descriptor)
        os.close(nowhere)
    return closed
