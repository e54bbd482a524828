"""Running jobs as child processes, so that no crash of one reaches another."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from datamodules.core.errors import UserError
from datamodules.workers.parallel import available_cores, die_with_parent
from launch import exit_codes
from launch.comparing.jobs import Job, Step
from launch.processes.local import vidlang_command
from pipeline.distributed.signals import stop_signals

log = logging.getLogger("vidlang")

_TAIL_BYTES = 2000


@dataclass
class Slot:
    """A place in which one job runs at a time."""

    environment: dict[str, str] = field(default_factory=dict)
    devices: int | None = None
    launcher: list[str] = field(default_factory=list)
    """What starts a training's ranks, if `train` does not do so itself."""
    job: Job | None = None
    running: tuple[Step, subprocess.Popen[bytes]] | None = None

    def start(self, step: Step) -> None:
        step.note_start()
        command = [*vidlang_command(), *step.arguments]
        if step.trains:
            command = [*self.launcher, *command, *([f"--devices={self.devices}"] if self.devices else [])]
        with step.log.open("ab") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | self.environment,
                preexec_fn=die_with_parent,
            )
        self.running = step, process


def local_slots(count: int, devices: int | None) -> list[Slot]:
    """Each has its share of the cores and of the GPUs."""
    if count == 1:
        return [Slot(devices=devices)]
    import torch

    gpus = torch.cuda.device_count()
    each = devices or gpus // count
    if gpus and not 0 < each * count <= gpus:
        raise UserError(f"{count} jobs at once need more than this host's {gpus} GPUs; lower --jobs or --devices")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    threads = {"OMP_NUM_THREADS": str(max(1, available_cores() // (count * max(1, each))))}
    shares = [{"CUDA_VISIBLE_DEVICES": ",".join(visible[n * each : (n + 1) * each])} for n in range(count)]
    return [Slot(threads | (share if gpus else {}), devices) for share in shares]


def run_jobs(jobs: Sequence[Job], slots: Sequence[Slot], after_each: Callable[[], object]) -> int:
    """Run what is not finished, failures of earlier attempts included.

    Returns STOPPED if a signal came first, or else the status of the last command that failed, or 0.
    """
    for job in jobs:
        for step in job.steps:
            step.forget_failure()
    waiting, stopping, last_failure = deque(jobs), False, 0

    def stop(number: int, frame: object) -> None:
        nonlocal stopping
        stopping = True
        for slot in slots:
            if slot.running and not slot.launcher:  # Slurm signals the ranks itself, and srun would kill them.
                slot.running[1].terminate()

    before = {number: signal.signal(number, stop) for number in stop_signals()}
    try:
        while True:
            for slot in slots:
                if slot.running and (status := slot.running[1].poll()) is not None:
                    (step, _), slot.running = slot.running, None
                    stopping = stopping or status == exit_codes.STOPPED
                    if not (stopping and status):
                        step.note_end(_failure(step, status) if status else None)
                        last_failure = status or last_failure
                        if slot.job and step.failure:
                            log.warning(f"{slot.job.name}: {step.failure} (see {step.log})")
                        after_each()
                while not (slot.running or stopping) and (slot.job or waiting):
                    slot.job = slot.job or waiting.popleft()
                    if upcoming := slot.job.next_step():
                        log.info(f"{slot.job.name}: {upcoming.title}")
                        slot.start(upcoming)
                    else:
                        slot.job = None
            if not any(slot.running for slot in slots):
                return exit_codes.STOPPED if stopping else last_failure
            time.sleep(0.1)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _failure(step: Step, status: int) -> str:
    if status < 0:
        return f"it was ended by {signal.Signals(-status).name}"
    with step.log.open("rb") as file:
        file.seek(max(0, step.log.stat().st_size - _TAIL_BYTES))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    own = [line for line in lines if not line.startswith(("srun:", "slurmstepd"))] or [f"status {status}"]
    return own[-1].removeprefix("vidlang: ")
