"""A thread that ends a stuck rank and says where it was stuck. Nothing here imports torch.

It counts its own ticks and not the clock, so the time for which a job is suspended counts for nothing.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Literal, NoReturn

from datamodules.core.redaction import without_secrets
from datamodules.workers.pending_reads import files_being_read
from pipeline.distributed import sentinel
from pipeline.distributed.signals import (
    STANDARD_ERROR,
    STOPPED_STATUS,
    noting_signals,
    release_closed_streams,
    stop_signals,
)

TIMED_OUT_STATUS = 1
STALL_SECONDS = 300.0
WITH_OTHER_RANKS = "while waiting for other ranks"
_TICK_SECONDS = 0.25
_BUSY_SHARE = 0.03
"""Of a core. The idle threads of gloo, NCCL and W&B take far less."""
_SIGNALLED_SECONDS = 10.0
_WAIT_FOR_RANKS_SECONDS = 7200.0
"""Outside training, one may have long work that the others have not. Its own watchdog ends it if it is stuck."""
_NATIVE_CALL_SECONDS = 300.0
_LAST_WORDS_SECONDS = 10.0

Trouble = Literal["stall", "stopped", "failed"]


class Watchdog:
    def __init__(self, timeout_seconds: float, before_exit: Callable[[int], object] = lambda status: None) -> None:
        self.timeout_seconds, self._before_exit = timeout_seconds, before_exit
        self.signalled = False
        """The ranks compare this between steps, so all save at the same one."""
        self.has_trained = False
        """Until it has, a signal need not wait for a read that blocks, as there is nothing to save."""
        self._blocked = 0.0
        self.report: Callable[[Trouble, str], None] = lambda trouble, message: None
        self._limit, self._stall_after, self._is_pacing, self._idle = timeout_seconds, float("inf"), False, 0.0

    def feed(self, at_least: float = 0) -> None:
        """Expect the next call within the timeout, or within `at_least` seconds if that is longer."""
        self._idle, self._is_pacing = 0.0, True
        self._limit = max(self.timeout_seconds, at_least)
        self._stall_after = float("inf") if at_least else min(STALL_SECONDS, self._limit / 2)

    def allow_long_work(self) -> None:
        """As at start-up: work may take any time, and only a process that does nothing is stuck."""
        self._idle, self._is_pacing, self._limit, self._stall_after = 0.0, False, self.timeout_seconds, float("inf")

    @contextmanager
    def watching(self, take_signals: bool = True) -> Iterator[None]:
        """Without `take_signals`, those that the caller holds back stay pending."""
        done = threading.Event()
        # Copied here: a program that is started while another thread sets a variable can fail with "Bad address".
        arguments = threading.get_ident(), done, dict(os.environ)
        ticking = threading.Thread(target=self._tick, args=arguments, name="watchdog", daemon=True)
        self.allow_long_work()
        with ExitStack() as stack:
            if take_signals:
                stack.enter_context(noting_signals(self._note_signal))
            stack.callback(release_closed_streams)
            dump_stacks_on_request()
            stack.callback(faulthandler.unregister, sentinel.DUMP_SIGNAL)
            ticking.start()
            stack.callback(ticking.join)
            stack.callback(done.set)
            yield

    def _note_signal(self) -> None:
        self.signalled = True

    def _tick(self, watched: int, done: threading.Event, environment: dict[str, str]) -> None:
        # Blocked here, a signal shows as pending even if the main thread is in a read that nothing interrupts.
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers := stop_signals())
        with _sentinel(environment) as show_life:
            last, used = time.monotonic(), _others_cpu_seconds()
            while not done.wait(_TICK_SECONDS):
                show_life(self._limit if self._is_pacing else max(self._limit, _NATIVE_CALL_SECONDS))
                if STANDARD_ERROR in release_closed_streams():
                    self.signalled = True
                passed, last = min(time.monotonic() - last, 2 * _TICK_SECONDS), time.monotonic()
                work, used = _others_cpu_seconds() - used, _others_cpu_seconds()
                is_busy = work > _BUSY_SHARE * passed
                self._idle = 0.0 if is_busy and not self._is_pacing else self._idle + passed
                self._blocked = 0.0 if is_busy or self.has_trained else self._blocked + passed
                self._judge(watched, self.signalled or bool(signal.sigpending() & numbers))

    def _judge(self, watched: int, signalled: bool) -> None:
        idle, limit = self._idle, self._limit
        if idle > self._stall_after:
            self._stall_after = float("inf")
            message = f"no step has ended for {idle:.0f} seconds, {_doing(watched)}"
            _in_a_thread(partial(self.report, "stall", message), wait=0)
        if signalled and self._blocked > _SIGNALLED_SECONDS and not self._waits_for_others(watched):
            self._end("stopped", f"stopped by a signal {_doing(watched)}", STOPPED_STATUS)
        if idle > limit and not self._is_pacing and _is_with_other_ranks(watched):
            limit = max(limit, _WAIT_FOR_RANKS_SECONDS)
        if idle > limit:
            message = f"timed out after {limit:g} seconds without progress, {_doing(watched)}"
            with suppress(OSError):
                os.write(STANDARD_ERROR, f"Timeout ({timedelta(seconds=round(limit))})!\n".encode())
            faulthandler.dump_traceback(STANDARD_ERROR)
            self._end("failed", f"{message} (trainer.timeout_seconds)", TIMED_OUT_STATUS)

    def _waits_for_others(self, watched: int) -> bool:
        """While workers make the first batch, or rank 0 prepares the run, this process is idle and not stuck."""
        return (self._is_pacing or _is_with_other_ranks(watched)) and not files_being_read()

    def _end(self, trouble: Trouble, message: str, status: int) -> NoReturn:
        with suppress(OSError):
            os.write(STANDARD_ERROR, f"vidlang: {message}\n".encode(errors="replace"))
        _in_a_thread(partial(self._before_exit, status), wait=1)
        _in_a_thread(partial(self.report, trouble, message), wait=_LAST_WORDS_SECONDS)
        os._exit(status)


def dump_stacks_on_request() -> None:
    """Call it again after a Trainer has run, which sets every handler that Python does not know of to the default."""
    faulthandler.unregister(sentinel.DUMP_SIGNAL)
    faulthandler.register(sentinel.DUMP_SIGNAL, STANDARD_ERROR)


def _in_a_thread(function: Callable[[], object], wait: float) -> None:
    """Because the run folder may be what hangs."""
    (thread := threading.Thread(target=function, daemon=True)).start()
    thread.join(wait)


@contextmanager
def _sentinel(environment: dict[str, str]) -> Iterator[Callable[[float], None]]:
    command = [sys.executable, "-I", "-S", sentinel.__file__, str(os.getpid())]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, env=environment
    ) as process:
        pipe = process.stdin
        assert pipe is not None
        os.set_blocking(pipe.fileno(), False)

        def show_life(limit: float) -> None:
            with suppress(OSError):
                pipe.write(f"{limit}\n".encode())

        try:
            yield show_life
        finally:
            process.kill()


def _others_cpu_seconds() -> float:
    return time.process_time() - time.thread_time()


def _is_with_other_ranks(thread: int) -> bool:
    return sys._current_frames()[thread].f_globals.get("__name__", "").startswith("torch.distributed.")


def _doing(thread: int) -> str:
    """Names the file that is waited for. Outside the storage layer, a thread's innermost calls hold that path."""
    if _is_with_other_ranks(thread):
        return WITH_OTHER_RANKS
    if files := files_being_read():
        return f"while waiting for {', '.join(sorted(set(files)))}"
    frames = sys._current_frames()
    stacks = [list(traceback.walk_stack(frame)) for frame in (frames.pop(thread), *frames.values())]
    if any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame, _ in stacks[0][:8]):
        return "while waiting for the loader"
    for stack in stacks:
        for frame, _ in stack[:5]:
            for name in ("location", "path", "self"):
                value = frame.f_locals.get(name)
                if isinstance(value, os.PathLike) or (name != "self" and isinstance(value, str)):
                    return f"while waiting for {without_secrets(os.fspath(value))}"
    frame, line = stacks[0][0]
    return f"in {frame.f_code.co_name} ({frame.f_code.co_filename}, line {line})"
