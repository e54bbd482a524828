"""Calls picklable cases in lane processes, which a server forks after importing torch and the product once."""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from launch.processes.local import reserved_port
from tests.cuda_lane.building import HERE, environment


class LaneError(Exception):
    """A case raised, or its process died. The message has the traceback."""


@dataclass(frozen=True)
class Outcome:
    """What one case came to on each rank."""

    values_or_none: list[Any]
    error: str | None

    @property
    def values(self) -> list[Any]:
        """What each rank returned. Raises LaneError if the case failed."""
        if self.error:
            raise LaneError(self.error)
        return self.values_or_none

    @property
    def value(self) -> Any:
        return self.values[0]


@dataclass(frozen=True)
class Request:
    cases: list[bytes]
    ranks: int
    variables: dict[str, str]
    folder: Path
    import_path: list[str]


def attempt(
    *cases: Callable[[], Any], ranks: int = 1, devices: int | None = None, memory_gb: float = 80
) -> list[Outcome]:
    """Call each case in turn on `ranks` new processes, which see `devices` GPUs (one each, unless given).

    A failure ends those processes, as it may leave CUDA or the other ranks stuck; later cases get new ones.
    """
    outcomes: list[Outcome] = []
    while len(outcomes) < len(cases):
        with reserved_port() as port:
            variables = os.environ | environment(devices or ranks, memory_gb)
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)} if ranks > 1 else {}
            # pytest names this folder's test modules from tests/, since it is a package and tests/ is not.
            import_path = [*sys.path, str(HERE.parent)]
            remaining = [pickle.dumps(case) for case in cases[len(outcomes) :]]
            replies = _ask(Request(remaining, ranks, variables, Path.cwd(), import_path))
        outcomes += [Outcome([pickle.loads(value) for value in values], error) for values, error in replies]
    return outcomes


def run(case: Callable[[], Any], devices: int = 1, memory_gb: float = 80) -> Any:
    """What one case returns in a new process."""
    return attempt(case, devices=devices, memory_gb=memory_gb)[0].value


def _ask(request: Request) -> list[tuple[list[bytes], str | None]]:
    _, connection = _server()
    try:
        connection.send(request)
        return connection.recv()
    except BaseException:  # Such as a test's timeout. The late reply must not answer the next request.
        _stop_server()
        raise


@cache
def _server() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "tests.cuda_lane.serving", str(theirs.fileno())]
        variables = os.environ | environment()
        process = subprocess.Popen(command, cwd=HERE.parents[1], env=variables, pass_fds=[theirs.fileno()])
    return process, Connection(ours.detach())


@atexit.register
def _stop_server() -> None:
    if _server.cache_info().currsize:
        process, connection = _server()
        _server.cache_clear()
        connection.close()
        process.send_signal(signal.SIGKILL)  # Its ranks die with it.
        process.wait()
