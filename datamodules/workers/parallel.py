"""Worker processes, and an ordered map over them that outlives a decoder's hang or crash."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from datamodules.core.errors import UserError
from datamodules.workers.heartbeat import Heartbeat, Silence, report_to

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_DEADLINE_SECONDS = 60.0
DEADLINE_SECONDS = 20.0
"""That of a loader's workers."""
RECORDS_IN_FLIGHT = 32

_PR_SET_PDEATHSIG = 1
TICK_SECONDS = 0.1
_RESULTS_A_WORKER = 4
# The first loss may be the machine's doing, or that of an earlier file that spoilt the process's memory.
ATTEMPTS = 2

# A child must never collect what it inherits: freeing its parent's decoder waits for ever for threads that a fork does
# not copy. Collecting would also touch, and so copy, every inherited object.
os.register_at_fork(after_in_child=gc.freeze)


@dataclass(frozen=True)
class Lost(Generic[T]):
    """Stands for the result of an item whose process hung or crashed on every attempt."""

    item: T
    reason: str


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def die_with_parent() -> None:
    """Have Linux end this process when its parent dies, so that a killed job leaves nothing running."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def require_deadline(seconds: float) -> None:
    if not seconds > 0:
        raise UserError(f"--decode_deadline is {seconds}; give a number of seconds above zero")


def crash_reason(status: int) -> str:
    return f"its decoder crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"


def hang_reason(deadline: float) -> str:
    return f"its decoder hung, and was killed after {deadline:g} s without a frame"


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], workers: int | None, deadline: float = DEFAULT_DEADLINE_SECONDS
) -> Generator[R | Lost[T], None, None]:
    """`map` on `workers` processes: one for each core if None, and this process alone, unguarded, if 0.

    A process is killed after `deadline` seconds without a result or a heartbeat. Only a few results are held at a time.
    """
    if workers == 0:
        yield from map(function, items)
        return
    pool = [_Worker(function) for _ in range(workers or available_cores())]
    tasks: deque[_Task] = deque()
    remaining = iter(items)
    try:
        while True:
            idle = [worker for worker in pool if worker.task is None]
            room = _RESULTS_A_WORKER * len(pool) - len(tasks)
            for worker, item in zip(idle, islice(remaining, room), strict=False):
                tasks.append(_Task(item))
                worker.take(tasks[-1])
            if not tasks:
                return
            if tasks[0].outcome is None:
                _attend(pool, deadline, TICK_SECONDS)
                continue
            result, error = tasks[0].outcome
            tasks.popleft()
            if error is not None:
                raise error
            yield result
            _attend(pool, deadline, 0)
    finally:
        for worker in pool:
            worker.stop()


@dataclass
class _Task:
    item: Any
    attempts: int = 0
    outcome: tuple[Any, Exception | None] | None = None


class _Worker:
    """One process, started when first needed and again after each loss. It has one task at a time."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._process: multiprocessing.Process | None = None
        self.task: _Task | None = None

    def take(self, task: _Task) -> None:
        if self._process is None:
            self._heartbeat = multiprocessing.RawValue(Heartbeat)
            self.pipe, theirs = multiprocessing.Pipe()
            arguments = (self._function, theirs, self.pipe, self._heartbeat)
            process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self._process = process
            theirs.close()
        task.attempts += 1
        self.task, self._silence = task, Silence(self._heartbeat)
        with suppress(ConnectionError):  # It died while idle, which `collect` will find.
            self.pipe.send(task.item)

    def collect(self) -> None:
        assert self.task is not None
        try:
            self.task.outcome, self.task = self.pipe.recv(), None
        except (EOFError, OSError):
            self._lose(crash_reason(self.stop()))

    def watch(self, seconds: float, deadline: float) -> None:
        if self._silence.after(seconds) > deadline:
            self.stop()
            self._lose(hang_reason(deadline))

    def _lose(self, reason: str) -> None:
        assert self.task is not None
        if self.task.attempts < ATTEMPTS:
            self.take(self.task)
        else:
            self.task.outcome, self.task = (Lost(self.task.item, reason), None), None

    def stop(self) -> int:
        """The exit status: minus the signal's number if a signal ended it."""
        if self._process is None:
            return 0
        process, self._process = self._process, None
        process.kill()
        process.join()
        self.pipe.close()
        return process.exitcode or 0


def _attend(pool: list[_Worker], deadline: float, timeout: float) -> None:
    """Take in the results that arrive within `timeout`, and charge the wait to the workers that gave none."""
    busy = [worker for worker in pool if worker.task is not None]
    started = time.monotonic()
    ready = wait([worker.pipe for worker in busy], timeout)
    # Capped, so that the time for which a job was suspended counts against no video.
    waited = min(time.monotonic() - started, timeout)
    for worker in busy:
        if worker.pipe in ready:
            worker.collect()
        else:
            worker.watch(waited, deadline)


def _serve(function: Callable[[Any], Any], pipe: Connection, parents_end: Connection, heartbeat: Heartbeat) -> None:
    # Ctrl-C reaches the whole job, and is the parent's to answer. SIGTERM stays: Python's exit relies on it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent()
    parents_end.close()
    report_to(heartbeat)
    with suppress(EOFError, ConnectionError):
        while True:
            item = pipe.recv()
            outcome: tuple[Any, Exception | None]
            try:
                outcome = function(item), None
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                outcome = None, error
            pipe.send(outcome)
