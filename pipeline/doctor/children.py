"""Work in a forked process, for a parent that must never wait on a device, a disk or the network."""

import faulthandler
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from datamodules.workers.parallel import die_with_parent

_LOG_BYTES = 3000
_OUTER_FRAMES = re.compile(rb"(most recent call first\):\n(?:  File .*\n){12})(?:  File .*\n)+")
_DUMP_SIGNAL = signal.SIGUSR2


class Child:
    """Not a `multiprocessing.Process`: Python joins those at exit, and one on a stuck mount outlives SIGKILL."""

    def __init__(self, work: Callable[[Connection], None], log: Path) -> None:
        self.pipe, theirs = Pipe()
        self._log = log
        self._pid = os.fork()
        if not self._pid:
            self._serve(work, theirs)
        theirs.close()

    def _serve(self, work: Callable[[Connection], None], pipe: Connection) -> None:
        status = 1
        try:
            os.setsid()  # So that its compilers and commands can be killed with it.
            die_with_parent()
            self.pipe.close()
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            # Libraries print to standard output too, where only the report belongs.
            sys.stdout = sys.stderr = log = self._log.open("w", buffering=1)
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
            faulthandler.enable(log, all_threads=False)
            faulthandler.register(_DUMP_SIGNAL, log, all_threads=False)
            work(pipe)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def messages(self) -> list[Any]:
        found = []
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                found.append(self.pipe.recv())
        return found

    def send(self, message: object) -> None:
        with suppress(OSError):
            self.pipe.send(message)

    def ending(self) -> str | None:
        """How it ended, if it has. It is left unreaped, so that its id still names its group when that is killed."""
        ended = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        if ended.si_code == os.CLD_EXITED:
            return f"exited with status {ended.si_status}"
        return f"was ended by {signal.Signals(ended.si_status).name}"

    def print_stack(self) -> None:
        os.kill(self._pid, _DUMP_SIGNAL)

    def end(self) -> None:
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError):
                kill(self._pid, signal.SIGKILL)
        patience = time.monotonic() + 0.2
        while not os.waitpid(self._pid, os.WNOHANG)[0] and time.monotonic() < patience:
            time.sleep(0.005)
        self.pipe.close()

    def printed(self) -> str:
        """The end of its output."""
        try:
            printed = self._log.read_bytes()
        except OSError:
            return ""
        printed = _OUTER_FRAMES.sub(rb"\1", printed)
        # From a line's start, as half of a URL could not be told from other text and cleared of its password.
        kept = printed if len(printed) <= _LOG_BYTES else printed[-_LOG_BYTES:].partition(b"\n")[2]
        return kept.decode(errors="replace")


def within(seconds: float, work: Callable[[], Any], log: Path) -> Any:
    """What `work` returns. Raises OSError with the reason if it fails or takes longer."""

    def answer(pipe: Connection) -> None:
        try:
            pipe.send((work(), None))
        except Exception as error:
            pipe.send((None, str(error) or repr(error)))

    child = Child(answer, log)
    try:
        has_ended = child.pipe.poll(seconds)
        answers = child.messages()
    finally:
        child.end()
    result, fault = answers[0] if answers else (None, "it crashed" if has_ended else f"no answer in {seconds:.0f} s")
    if fault:
        raise OSError(fault)
    return result
