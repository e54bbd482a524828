"""Thirty random kills and signals, to a rank, the launcher or the whole group, lose nothing."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest

from launch import exit_codes
from launch.local import vidlang_command
from tests.processes import children, started
from tests.ranks import Case, launch
from tests.support import assert_identical_runs, saved_steps, steps_done, toy_arguments, wait_for

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]

BLOWS = 30
KEEP = 2
SETTINGS = {
    "stages.encoders.steps": 40,
    "stages.joint.steps": 260,
    "trainer.workers": 1,
    "checkpoint.every": 2,
    "checkpoint.keep_last": KEEP,
}


def test_soak(features, tmp_path):
    rng, run, log = random.Random(0), tmp_path / "run", tmp_path / "log"
    command = [*vidlang_command(), "train", *toy_arguments(features, run, SETTINGS), "--devices", 2]
    newest = 0
    for blow in range(BLOWS):
        number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1])
        starts = log.read_text().count("from step") if log.exists() else 0
        with started(command, log) as job:
            wait_for(lambda: log.read_text().count("from step") > starts or job.poll())  # noqa: B023
            wait_for(lambda: steps_done(run) >= newest + blow % 6 or job.poll())  # noqa: B023
            time.sleep(rng.uniform(0, 0.4))
            assert job.poll() is None, log.read_text()[-3000:]
            with suppress(ProcessLookupError):
                os.kill(rng.choice([-job.pid, job.pid, *children(job.pid)]), number)
            status = job.wait(120)
        time.sleep(0.2)  # Ranks whose launcher was killed end a moment after it.
        saved = saved_steps(run)
        assert max(saved, default=0) >= newest
        if number == signal.SIGKILL:
            assert len(saved) <= KEEP + 1  # It can fall between a commit and the pruning that follows.
        else:
            assert (status, saved[-1]) == (exit_codes.STOPPED, steps_done(run)) and len(saved) <= KEEP, log.read_text()
        assert len(list((run / "checkpoints").iterdir())) <= KEEP + 1
        newest = max(saved, default=0)

    assert newest > 40 and "damaged" not in log.read_text()
    with started(command, log) as job:
        assert job.wait(900) == 0
    launch(2, Case(features, tmp_path / "unbroken", SETTINGS | {"checkpoint.every": None}))
    assert_identical_runs(run, tmp_path / "unbroken")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-00000298", "step-00000300"]
