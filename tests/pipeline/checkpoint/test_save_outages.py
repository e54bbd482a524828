"""Checkpoints in a real S3 on loopback, which goes away for a while or for good."""

from dataclasses import dataclass

import pytest
import torch

import pipeline
from datamodules import UserError
from launch import exit_codes
from launch.processes.local import vidlang_command
from pipeline.checkpoint.store import CheckpointStore
from tests.processes import started
from tests.ranks import AtStep, SignalDuring
from tests.support import cli, curve, events, steps_done, toy_arguments, train_toy, wait_for

pytestmark = pytest.mark.slow


@dataclass(eq=False)
class Do(AtStep):
    action: object = None

    def act(self, module):
        self.action()


def assert_same_weights(run, other):
    assert curve(run) == curve(other)
    torch.testing.assert_close(pipeline.load(run).weights, pipeline.load(other).weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "matching", ["", pytest.param("PUT .*distcp", marks=pytest.mark.acceptance)], ids=["every request", "the tensors"]
)
def test_training_goes_on_while_a_save_waits_out_an_outage(features, tmp_path, unbroken, s3, monkeypatch, matching):
    monkeypatch.setattr("pipeline.checkpoint.writer._WAIT_FOR_A_STORE_SECONDS", 0.3)
    store = f"{s3.url}/run [1]"
    # The outage ends only when training has got to step 10, so a loop that waited for the save would never end.
    outage = [Do(2, action=lambda: s3.faults.begin("fail", matching)), Do(10, action=s3.faults.end)]
    settings = {"checkpoint.folder": store, "checkpoint.every": 4, "trainer.outage_seconds": 60}
    train_toy(features, tmp_path, settings, callbacks=outage)
    assert_same_weights(tmp_path, unbroken)
    assert "step 4 is waiting" in events(tmp_path, "outage")[0]["message"]
    assert events(tmp_path, "saved")[0]["step"] == 4 and CheckpointStore(store).steps()[-1] == 20


@pytest.mark.acceptance
def test_an_outage_that_outlasts_the_wait_ends_with_the_status_that_is_restarted(features, tmp_path, s3, capfd):
    settings = {"checkpoint.folder": s3.url, "trainer.steps": 3, "trainer.outage_seconds": 1}
    with s3.outage("fail", "PUT .*distcp"):
        status, _, errors = cli(capfd, "train", *toy_arguments(features, tmp_path, settings), "--restarts", 1)
    assert status == exit_codes.OUTAGE and errors.count("restart 1 of 1") == 1
    assert len(events(tmp_path, "started")) == 2 and "could not save" in pipeline.status(tmp_path).reason
    with s3.outage():  # A job that is restarted while it lasts must not take the store for empty.
        assert (
            cli(capfd, "train", *toy_arguments(features, tmp_path, settings), "--restarts", 0)[0] == exit_codes.OUTAGE
        )
    assert train_toy(features, tmp_path, settings).finished


@pytest.mark.acceptance
def test_the_local_launcher_starts_its_ranks_again_after_an_outage(features, tmp_path, s3):
    run, log = tmp_path / "run", tmp_path / "log"
    settings = {"checkpoint.folder": s3.url, "checkpoint.every": 4, "trainer.outage_seconds": 3}
    s3.faults.begin("fail", "PUT .*step-00000012/__1_0.distcp")
    with started([*vidlang_command(), "train", *toy_arguments(features, run, settings), "--devices", 2], log) as job:
        wait_for(lambda: "restart 1 of 3" in log.read_text() or job.poll())
        s3.faults.end()
        assert job.wait(300) == 0, log.read_text()
    assert steps_done(run) == 20 and [event["step"] for event in events(run, "started")] == [0, 8]


def test_a_damaged_checkpoint_in_an_object_store_is_moved_aside_whole(features, tmp_path, unbroken, s3):
    settings = {"checkpoint.folder": s3.url, "checkpoint.every": 2}
    train_toy(features, tmp_path, settings, callbacks=[SignalDuring(4)])
    s3.files.rm_file(f"{s3.url}/step-00000004/state.json")
    before = sorted(s3.files.cat(s3.files.find(f"{s3.url}/step-00000004")).values())
    train_toy(features, tmp_path, settings, callbacks=[SignalDuring(4)])
    assert sorted(s3.files.cat(s3.files.find(f"{s3.url}/set-aside/step-00000004.1")).values()) == before
    assert curve(tmp_path) == curve(unbroken)[:4]
    assert pipeline.status(tmp_path).last_good_checkpoint == f"{s3.url}/step-00000004"


def test_a_misspelt_bucket_is_refused_and_not_made(features, tmp_path, s3):
    with pytest.raises(UserError, match="bucket does not exist"):
        train_toy(features, tmp_path, {"checkpoint.folder": f"{s3.url}x/run"})
    assert not s3.files.exists(f"{s3.url}x")
