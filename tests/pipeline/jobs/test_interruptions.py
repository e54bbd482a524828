"""Hang-ups, closed logs, suspension and reads that never return, in real processes."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import pipeline
from launch import exit_codes
from launch.cli import main
from launch.processes.local import vidlang_command
from tests.processes import descendants, started
from tests.ranks import STRATEGIES, AtStep, Case, SignalDuring, launch
from tests.support import curve, events, saved_steps, steps_done, toy_arguments, train_toy, wait_for

pytestmark = pytest.mark.slow

ENDLESS = {"trainer.steps": 100_000, "trainer.workers": 1, "trainer.compile": False}


def test_a_hang_up_saves_unless_it_is_ignored_as_under_nohup(features, tmp_path):
    case = Case(features, tmp_path / "run", {"trainer.steps": 5}, [SignalDuring(2, number=signal.SIGHUP)])
    ignoring = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    launch(1, case, ignoring, Case(features, tmp_path / "nohup", case.overrides, case.callbacks))
    assert saved_steps(tmp_path / "run") == [2] and saved_steps(tmp_path / "nohup")[-1] == 5


@pytest.mark.parametrize(
    ("how", "devices"),
    [
        ("closed log", 1),
        *(pytest.param(*one, marks=pytest.mark.acceptance) for one in (("closed log", 2), ("hang-up", 2))),
    ],
)
def test_a_job_whose_terminal_or_log_goes_away_saves(features, tmp_path, how, devices):
    command = [*vidlang_command(), "train", *toy_arguments(features, tmp_path, ENDLESS), "--devices", str(devices)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True) as job:
        try:
            next(line for line in job.stdout if line.startswith(b"step 2/"))
            job.stdout.close() if how == "closed log" else os.killpg(job.pid, signal.SIGHUP)
            assert job.wait(120) == exit_codes.STOPPED
        finally:
            job.kill()
    assert saved_steps(tmp_path) == [steps_done(tmp_path)]


@dataclass(eq=False)
class Suspend(AtStep):
    """Rank 0 is stopped in the middle of a step, as are the others, which by then wait for it in a collective."""

    seconds: float = 0

    def act(self, module):
        ranks = module.parallelism.cluster.world_size
        siblings = Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read_text().split()
        pids = " ".join(siblings if ranks > 1 else [str(os.getpid())])
        subprocess.run(
            ["sh", "-c", f"sleep 0.5; kill -STOP {pids}; sleep {self.seconds}; kill -CONT {pids}"], check=True
        )


def test_a_job_that_is_suspended_for_longer_than_its_timeout_goes_on(features, tmp_path, unbroken):
    launch(1, Case(features, tmp_path, {"trainer.timeout_seconds": 5}, [Suspend(2, seconds=6), SignalDuring(4)]))
    assert curve(tmp_path) == curve(unbroken)[:4]


@pytest.mark.acceptance
@pytest.mark.parametrize("name", ["ddp", "fsdp", "zero3"])
def test_ranks_that_are_suspended_for_longer_than_a_collective_waits_go_on(features, tmp_path, name):
    settings = STRATEGIES[name] | {"trainer.timeout_seconds": 10, "trainer.workers": 1, "trainer.steps": 5}
    launch(2, Case(features, tmp_path, settings, [Suspend(2, seconds=75)]))
    assert saved_steps(tmp_path)[-1] == 5


class HoldTheInterpreter(AtStep):
    def act(self, module):
        time.sleep(1)  # For the watchdog to pass on that the trials, with their longer limit, are over.
        ctypes.PyDLL(None).system(b"exec sleep 30")


@dataclass
class Logged:
    path: Path

    def __call__(self):
        os.dup2(os.open(self.path, os.O_CREAT | os.O_WRONLY), 2)


@pytest.mark.acceptance
def test_a_rank_stuck_with_the_interpreters_lock_is_ended_and_shows_its_stack(features, tmp_path):
    case = Case(features, tmp_path / "run", {"trainer.timeout_seconds": 5}, [HoldTheInterpreter(2)])
    launch(1, Logged(tmp_path / "log"), case, expect=-signal.SIGKILL)
    assert "in native code" in (log := (tmp_path / "log").read_text()) and "in act" in log


def run_command(*arguments):
    sys.exit(main(list(arguments)))


@pytest.fixture
def hung(features, tmp_path):
    """Shards whose manifest blocks whoever opens it."""
    shards = shutil.copytree(features, tmp_path / "shards")
    (shards / "manifest.json").unlink()
    os.mkfifo(shards / "manifest.json")
    return shards


def test_a_read_that_blocks_at_start_up_times_out_and_names_the_file(hung, tmp_path):
    command = partial(run_command, "train", *toy_arguments(hung, tmp_path / "run", {"trainer.timeout_seconds": 2}))
    launch(1, Logged(tmp_path / "log"), command, expect=1)
    assert f"while waiting for {hung / 'manifest.json'}" in (tmp_path / "log").read_text().splitlines()[-1]


@dataclass(eq=False)
class HangTheIndexes(Callback):
    """From here on they block whoever opens them. Only the loader's workers have yet to."""

    shards: Path
    number: int = 0

    def on_fit_start(self, trainer, module):
        for index in self.shards.glob("*.index.json"):
            index.unlink()
            os.mkfifo(index)
        os.kill(os.getpid(), self.number)


@pytest.mark.parametrize(
    ("timeout", "number", "status"), [(4, 0, 1), pytest.param(999, signal.SIGTERM, 75, marks=pytest.mark.acceptance)]
)
def test_a_read_that_blocks_in_a_loader_worker_is_named(features, tmp_path, unbroken, timeout, number, status):
    shards, run = shutil.copytree(features, tmp_path / "shards"), shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "step-00000020")
    case = Case(
        shards, run, {"trainer.timeout_seconds": timeout, "trainer.workers": 1}, [HangTheIndexes(shards, number)]
    )
    launch(1, Logged(tmp_path / "log"), case, expect=status)
    assert f"while waiting for {shards}/shard-" in pipeline.status(run).reason


@pytest.mark.acceptance
@pytest.mark.parametrize("devices", [1, 2])
def test_a_signal_ends_a_job_that_is_blocked_at_start_up(hung, tmp_path, devices):
    log = tmp_path / "log"

    def is_blocked(pid):
        with suppress(FileNotFoundError):
            return Path(f"/proc/{pid}/wchan").read_text() in ("wait_for_partner", "fifo_open")

    with started(
        [*vidlang_command(), "train", *toy_arguments(hung, tmp_path / "run"), "--devices", devices], log
    ) as job:
        wait_for(lambda: any(map(is_blocked, [job.pid, *descendants(job.pid)])))
        job.terminate()
        assert job.wait(120) == exit_codes.STOPPED
    assert f"stopped by a signal while waiting for {hung / 'manifest.json'}" in log.read_text()


@dataclass(eq=False)
class WaitForTheStall(AtStep):
    run: Path = None

    def act(self, module):
        wait_for(lambda: events(self.run, "stall"))


def test_a_stall_is_recorded_once_and_the_job_goes_on(features, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.distributed.watchdog.STALL_SECONDS", 1.5)
    train_toy(features, tmp_path, callbacks=[WaitForTheStall(2, run=tmp_path), SignalDuring(4)])
    assert [event["step"] for event in events(tmp_path, "stall") if event["step"] == 2] == [2]
    assert saved_steps(tmp_path) == [4]
