"""Worker processes, and an ordered map over them that outlives a decoder's hang or crash."""

import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, TypeVar

from datamodules.core.errors import UserError
from datamodules.workers.child import ATTEMPTS, TICK_SECONDS, Child, crash_reason, hang_reason, listen
from datamodules.workers.child import die_with_parent as die_with_parent

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_DEADLINE_SECONDS = 60.0
DEADLINE_SECONDS = 20.0
"""That of a loader's workers."""
RECORDS_IN_FLIGHT = 32

_RESULTS_A_WORKER = 4


@dataclass(frozen=True)
class Lost(Generic[T]):
    """Stands for the result of an item whose process hung or crashed on every attempt."""

    item: T
    reason: str


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_deadline(seconds: float) -> None:
    if not seconds > 0:
        raise UserError(f"--decode_deadline is {seconds}; give a number of seconds above zero")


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
        self.child: Child[Connection] | None = None
        self.task: _Task | None = None

    def take(self, task: _Task) -> None:
        self.child = self.child or Child(partial(_serve, self._function), Pipe())
        self.child.restart_clock()
        task.attempts += 1
        self.task = task
        with suppress(ConnectionError):  # It died while idle, which `attend` will find.
            self.child.channel.send(task.item)

    def attend(self, has_answered: bool, waited: float, deadline: float) -> None:
        assert self.task is not None and self.child is not None
        if has_answered:
            try:
                self.task.outcome, self.task = self.child.channel.recv(), None
            except (EOFError, OSError):
                self._lose(crash_reason(self.stop()))
        elif self.child.hangs(waited, deadline):
            self.stop()
            self._lose(hang_reason(deadline))

    def _lose(self, reason: str) -> None:
        assert self.task is not None
        if self.task.attempts < ATTEMPTS:
            self.take(self.task)
        else:
            self.task.outcome, self.task = (Lost(self.task.item, reason), None), None

    def stop(self) -> int:
        child, self.child = self.child, None
        return child.stop() if child else 0


def _attend(pool: list[_Worker], deadline: float, timeout: float) -> None:
    """Take in the results that arrive within `timeout`, and charge the wait to the workers that gave none."""
    busy = {worker.child: worker for worker in pool if worker.child and worker.task is not None}
    answered, waited = listen(list(busy), timeout)
    for child, worker in busy.items():
        worker.attend(child in answered, waited, deadline)


def _serve(function: Callable[[Any], Any], pipe: Connection) -> None:
    # Ctrl-C reaches the whole job, and is the parent's to answer. The parent's handler of SIGTERM is not the child's.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    while True:
        item = pipe.recv()
        outcome: tuple[Any, Exception | None]
        try:
            outcome = function(item), None
        except Exception as error:
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
            outcome = None, error
        pipe.send(outcome)
