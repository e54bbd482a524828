"""`vidlang status` tells how a run is doing, from its folder alone."""

import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import pipeline
from pipeline import TrainingError
from tests.ranks import AtStep, BadRecords, Case, KillAfter, SignalDuring, launch
from tests.support import cli, curve, files_in, train_toy

WITHOUT_TORCH = "import sys; from launch.cli import main; assert not main() and 'torch' not in sys.modules"


def status_of(run):
    """From another process, as a lock says nothing to the one that holds it."""
    command = [sys.executable, "-c", WITHOUT_TORCH, "status", str(run), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@dataclass(eq=False)
class Ask(AtStep):
    run: Path = None
    answer: dict = None

    def act(self, module):
        self.answer = status_of(self.run)


def test_a_run_is_running_then_stopped_then_finished(features, tmp_path, capfd):
    settings, bad = {"checkpoint.every": 2, "trainer.max_bad_steps": 2}, BadRecords(range(140, 160))
    train_toy(features, tmp_path, settings, callbacks=[ask := Ask(3, run=tmp_path), SignalDuring(5)])
    assert (ask.answer["state"], ask.answer["step"], ask.answer["loss"]) == ("running", 3, curve(tmp_path)[2]["loss"])
    assert ask.answer["seconds_left"] == pytest.approx(17 * 10 / ask.answer["samples_per_second"])

    before, stopped = files_in(tmp_path), pipeline.status(tmp_path)
    assert (stopped.state, stopped.step, stopped.total_steps, stopped.restarts) == ("stopped", 5, 20, 0)
    assert (
        stopped.last_good_checkpoint == str(tmp_path / "checkpoints" / "step-00000005") and "signal" in stopped.reason
    )
    assert files_in(tmp_path) == before

    train_toy(features, tmp_path, settings, callbacks=[bad])
    status, output, _ = cli(capfd, "status", tmp_path)
    assert status == 0 and output.startswith("finished: ") and "rollback at step 16: 2 steps in a row" in output
    rows = {line[:22].strip(): line[22:] for line in output.splitlines()}
    assert (rows["step"], rows["restarts"], rows["rollbacks"]) == ("20 of 20 (joint)", "1", "1")


def test_a_failed_run_says_why_and_names_the_last_good_checkpoint(features, tmp_path):
    settings = {"checkpoint.every": 2, "trainer.max_bad_steps": 3, "trainer.max_rollbacks": 0}
    with pytest.raises(TrainingError) as error:
        train_toy(features, tmp_path, settings, callbacks=[BadRecords(range(50, 200))])
    found = pipeline.status(tmp_path)
    assert (found.state, found.reason, found.last_good_step) == ("failed", str(error.value), 4)
    assert (found.step, found.loss, found.skipped_steps) == (8, None, 2)


class Dawdle(AtStep):
    def on_train_batch_start(self, trainer, module, batch, index):
        time.sleep(1 if (trainer.global_rank, module.state.step) == (self.rank, self.step) else 0)


@pytest.mark.slow
def test_a_killed_job_has_failed_and_the_slowest_rank_is_named(features, tmp_path):
    callbacks = [Dawdle(2, rank=1), KillAfter(3, run=tmp_path, saved=2)]
    launch(2, Case(features, tmp_path, {"checkpoint.every": 2}, callbacks), expect=-signal.SIGKILL, grace_seconds=0)
    found = pipeline.status(tmp_path)
    assert (found.state, found.step, found.last_good_step, found.slowest_rank) == ("failed", 3, 2, 1)

    # On a file system whose locks stay on their host, a job that has lately ended a step is taken to be running.
    (tmp_path / "events.jsonl").write_text((tmp_path / "events.jsonl").read_text().splitlines()[0] + "\n")
    (tmp_path / ".lock").write_text("process 7 on another-host")
    assert pipeline.status(tmp_path).state == "running"


def test_a_run_of_the_first_release_and_a_folder_that_is_no_run(tmp_path, capfd):
    run = shutil.copytree(Path(__file__).parents[2] / "compatibility" / "version-1" / "run", tmp_path / "run")
    found = pipeline.status(run)
    assert (found.state, found.last_good_step) == ("stopped", 4)
    status, _, errors = cli(capfd, "status", tmp_path / "nothing")
    assert status == 2 and "is not a run" in errors
