"""Worker processes, and an ordered map over them that holds only a few results at a time."""

import ctypes
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_PR_SET_PDEATHSIG = 1


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def die_with_parent() -> None:
    """Have Linux end this process when its parent dies, so that a killed job leaves nothing running."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int | None) -> Iterator[R]:
    """`map` on `workers` processes: one for each core if None, and this process alone if 0."""
    if workers == 0:
        yield from map(function, items)
        return
    workers = workers or available_cores()
    pool = ProcessPoolExecutor(workers, initializer=die_with_parent)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
