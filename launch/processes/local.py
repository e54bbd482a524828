"""Ranks on one host, as child processes that never outlive their launcher.

`torch.distributed.run` would not do. Its ranks outlive a launcher that is killed, it turns every exit status into 1
and a traceback, and it restarts after a user's mistake as it does after an outage.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from datamodules.workers.parallel import available_cores, die_with_parent
from launch import exit_codes
from pipeline.distributed.signals import noting_signals

log = logging.getLogger("vidlang")

_EXPLAINED = (exit_codes.MISTAKE, exit_codes.GAVE_UP, exit_codes.OUTAGE)
_GRACE_SECONDS = 10
"""After one rank fails, the time that the others get to print their own errors or stacks."""


def vidlang_command() -> list[str]:
    """The installed script. With `python -m`, a user's own launch.py or pipeline.py would shadow our packages."""
    running = Path(sys.argv[0])
    script = running.absolute() if running.name == "vidlang" else Path(sysconfig.get_path("scripts")) / "vidlang"
    return [sys.executable, str(script)]


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that rank 0 can listen on. It stays bound meanwhile, or some other connection could be given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def run_ranks(arguments: list[str], count: int, restarts: int = 0) -> int:
    """After an outage the ranks are started again, up to `restarts` times."""
    ranks: list[subprocess.Popen[bytes]] = []
    stopping = False

    def ask_to_stop() -> None:
        nonlocal stopping
        stopping = True
        for rank in ranks:
            rank.terminate()

    for attempt in range(restarts + 1):
        if attempt:
            log.warning(restart_notice(attempt, restarts))
        with reserved_port() as port:
            ranks[:] = _start(arguments, count, port)
            with noting_signals(ask_to_stop):
                status = _wait(ranks)
        if status != exit_codes.OUTAGE or stopping:
            break
        arguments = [argument for argument in arguments if argument != "--start_over"]
    return status


def restart_notice(attempt: int, restarts: int) -> str:
    return f"starting the job again after the outage (restart {attempt} of {restarts})"


def _start(arguments: list[str], count: int, port: int) -> list[subprocess.Popen[bytes]]:
    defaults = {"OMP_NUM_THREADS": str(max(1, available_cores() // count))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    place = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    return [
        subprocess.Popen(
            [*vidlang_command(), *arguments],
            env={**defaults, **os.environ, **place, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            preexec_fn=die_with_parent,
        )
        for rank in range(count)
    ]


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The status that says why the job failed, or that of the first rank to fail, or else that of rank 0."""
    failure, deadline = None, float("inf")
    while True:
        statuses = [rank.poll() for rank in ranks]
        for number, status in enumerate(statuses):
            if failure is None and status and status != exit_codes.STOPPED:
                failure, deadline = status if status > 0 else 128 - status, time.monotonic() + _GRACE_SECONDS
                if status < 0:
                    log.warning(f"rank {number} was ended by {signal.Signals(-status).name}")
        if None not in statuses:
            # The others crash when they lose contact, and may be the first to exit.
            return next((status for status in statuses if status in _EXPLAINED), failure or statuses[0] or 0)
        if time.monotonic() > deadline:
            for rank in ranks:
                rank.kill()
        time.sleep(0.05)
