"""Signals that ask for a checkpoint and a stop, and a timer that ends a stuck rank."""

from __future__ import annotations

import faulthandler
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_STANDARD_ERROR = 2


@dataclass
class Watchdog:
    timeout_seconds: float
    signalled: bool = False

    def feed(self, at_least: float = 0) -> None:
        """Restart the timer. When it runs out, every thread's stack is printed and the process exits with 1.

        The timer is a native thread, so it fires even if the stuck code holds the interpreter's lock.
        """
        faulthandler.dump_traceback_later(max(self.timeout_seconds, at_least), exit=True, file=_STANDARD_ERROR)

    def rest(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The handler only sets a flag. The ranks compare flags between steps, so all save at the same one."""

        def note(number: int, frame: object) -> None:
            self.signalled = True
            if number == signal.SIGINT:
                signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C does not wait.

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT) if on_main_thread else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        # A launcher may hold these back until now, so that one sent during start-up is not fatal.
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        try:
            yield
        finally:
            self.rest()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for number, handler in previous.items():
                signal.signal(number, handler)
