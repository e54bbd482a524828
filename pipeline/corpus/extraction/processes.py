"""One process for each device of a host, dividing the host's shards as hosts divide a folder's.

They are new interpreters. A fork cannot use CUDA once its parent has, and `multiprocessing` would run the caller's
script again in each of them.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stderr
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from datamodules.core.errors import UserError, VidlangError
from datamodules.core.progress import with_progress
from datamodules.shards.format.job import Share, WriteReport
from datamodules.shards.shardset import ShardSet
from datamodules.workers.child import TICK_SECONDS, die_with_parent
from datamodules.workers.parallel import available_cores
from pipeline.core.devices import keep_freed_memory, pick_device

log = logging.getLogger("vidlang")

Work = Callable[[ShardSet, torch.device, Share, Callable[[], None] | None], WriteReport]
"""Stores a share on a device, and calls the last argument for each record. It must pickle."""

_MOST_WORKERS_A_GPU = 8
_LOGGERS = ("vidlang", "datamodules")
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class _WithoutMain(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError("another process has another __main__")
        return NotImplemented


def can_be_sent(value: object) -> bool:
    try:
        with Path(os.devnull).open("wb") as nowhere:
            _WithoutMain(nowhere).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def devices_for(
    device: str, devices: int | None, source: ShardSet, share: Share, backbone: object = None, runs_network: bool = True
) -> list[torch.device]:
    """The device of each process."""
    shards = len(share.of([entry.name for _, entry in source.shards]))
    if devices is not None and devices < 1:
        raise UserError(f"--devices is {devices}; it must be above zero")
    first = pick_device(device)
    gpus = torch.cuda.device_count() if first.type == "cuda" and runs_network else 0
    if "LOCAL_RANK" in os.environ:
        if devices not in (None, 1, started := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
            raise UserError(f"--devices is {devices} and the launcher started {started} on this host; make them agree")
        # A scheduler may show each task only its own GPU.
        return [torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")]
    if gpus and (devices or 0) > gpus:
        raise UserError(f"--devices is {devices} and this host shows {gpus} GPUs; use --devices {gpus}")
    count = devices or gpus or 1
    if count > 1 and not can_be_sent(backbone):
        reason = "other processes cannot import this backbone's `build`; define it at the top of a module"
        if devices:
            raise UserError(f"{reason}, or use devices=1")
        log.warning(f"using one of the {gpus} GPUs, as {reason}")
        count = 1
    if count > shards > 0:
        log.warning(f"a process takes whole shards, and this host has {shards} for its {count} devices")
    count = max(1, min(count, shards))
    return [torch.device("cuda", index) if gpus else torch.device("cpu") for index in range(count)]


def workers_for(targets: list[torch.device]) -> int:
    """Decoding processes for each device."""
    cores = available_cores() // max(len(targets), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return max(1, min(_MOST_WORKERS_A_GPU, cores)) if targets[0].type == "cuda" else 1


def on_devices(
    work: Work, source: ShardSet, out: Path, share: Share, devices: list[torch.device], doing: str
) -> WriteReport:
    """A shard counts as finished if `out` holds a file of its name."""
    if len(devices) == 1:
        return _on_device(work, source, devices[0], share, None)
    return in_processes(partial(_on_device, work), source, out, share, devices, doing)


def _on_device(
    work: Work, source: ShardSet, device: torch.device, share: Share, on_record: Callable[[], None] | None
) -> WriteReport:
    keep_freed_memory(device)
    # Libraries put their workspaces on the current GPU, which would be the first one for every process.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return work(source, device, share, on_record)


def in_processes(
    work: Work, source: ShardSet, out: Path, share: Share, devices: list[torch.device], doing: str = "Extracting"
) -> WriteReport:
    """The first failure ends all the processes, and is raised here. Finished shards stay, for the next attempt."""
    threads = {"OMP_NUM_THREADS": str(max(1, available_cores() // len(devices)))}
    records = {entry.name: entry.records for _, entry in source.shards}
    total = sum(records[name] for name in share.of(list(records)) if not (out / name).exists())
    reports: list[WriteReport] = []
    with ExitStack() as stack:
        running = {}
        for number, device in enumerate(devices):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)]
                process = subprocess.Popen(
                    command, env=threads | os.environ, pass_fds=[theirs.fileno()], preexec_fn=_tie_to_parent
                )
            for ending in (ours.close, process.wait, process.kill):
                stack.callback(ending)
            running[ours] = process, f"process {number} of {len(devices)} (on {device})"
        for number, (pipe, device) in enumerate(zip(running, devices, strict=True)):
            # These parts make up exactly this host's share, so hosts need not have as many devices as each other.
            part = Share(share.rank + share.world_size * number, share.world_size * len(devices))
            try:
                pipe.send((work, source.given_location, device, part))
            except OSError:
                break  # It has died, which `_attend` reports.
        for _ in with_progress(_attend(running, reports), f"{doing} on {len(devices)} devices", total):
            pass
    return _joined(reports)


def _tie_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer.
    die_with_parent()


def _attend(
    running: dict[Connection, tuple[subprocess.Popen[bytes], str]], reports: list[WriteReport]
) -> Iterator[None]:
    """Yields for each record that any process finishes."""
    running, logged = dict(running), set()
    while running:
        wait(list(running), TICK_SECONDS)
        for pipe, (process, name) in list(running.items()):
            # The pipe alone would not tell of a death: the process's decoders hold it open too.
            has_ended = process.poll() is not None
            try:
                if not pipe.poll():
                    if has_ended:
                        raise EOFError
                    continue
                message = pipe.recv()
            except (EOFError, OSError):
                status = process.wait()
                cause = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                raise VidlangError(f"{name} {cause}. The same command goes on from the finished shards") from None
            if message is None:
                yield
            elif isinstance(message, WriteReport):
                reports.append(message)
                del running[pipe]
            elif isinstance(message, Exception):
                message.add_note(f"That was {name}.")
                raise message
            elif message not in logged:  # Every process gives the same warnings about the source.
                logged.add(message)
                log.log(*message)


def _joined(reports: list[WriteReport]) -> WriteReport:
    if whole := [report for report in reports if not report.unfinished_shards]:
        return whole[0]
    return WriteReport(
        videos=sum(report.videos for report in reports),
        captions=sum(report.captions for report in reports),
        shards=sum(report.shards for report in reports),
        left_out=[problem for report in reports for problem in report.left_out],
        dropped_captions=[problem for report in reports for problem in report.dropped_captions],
        unfinished_shards=min(report.unfinished_shards for report in reports),
    )


class _ToParent(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send((record.levelno, record.getMessage()))


def serve(descriptor: int) -> None:
    """The program of one process."""
    pipe = Connection(descriptor)
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_ToParent(pipe)], False
        logger.setLevel(logging.INFO)
    try:
        work, location, device, share = pipe.recv()
        # The parent draws one bar for all.
        with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):
            pipe.send(work(ShardSet(location), device, share, lambda: pipe.send(None)))
    except Exception as error:
        trace = traceback.format_exc()
        try:
            sent = pickle.loads(pickle.dumps(error))
        except Exception:  # Some libraries' errors do not survive that.
            sent = RuntimeError(repr(error))
        sent.add_note(trace)
        pipe.send(sent)
