import json
import os
import pickle
import resource
import shutil
import signal

import fsspec
import pytest
import torch

import pipeline
from datamodules import UserError
from pipeline import TrainingError
from pipeline.checkpoint.format import read_tensors
from pipeline.checkpoint.store import CheckpointStore
from tests.ranks import STRATEGIES, AtStep, Case, Failing, SignalDuring, launch
from tests.support import assert_identical_runs, curve, lines, saved_steps, saved_tensors, train_toy


def test_retention_keeps_the_last_the_best_and_every_nth(features, tmp_path):
    retention = {"checkpoint.keep_last": 2, "checkpoint.keep_every": 8, "checkpoint.every": 1}
    train_toy(features, tmp_path, retention | {"trainer.validate_every": 3}, val_shards=features)
    recalls = {
        line["step"]: line["val/R@1"] + line["val/R@5"] + line["val/R@10"]
        for line in lines(tmp_path / "metrics.jsonl")
        if "val/R@1" in line
    }
    best = max(recalls, key=recalls.get)
    assert list(recalls) == [3, 6, 9, 12, 15, 18, 20]
    assert saved_steps(tmp_path) == sorted({8, 16, 19, 20, best})
    assert len(list((tmp_path / "checkpoints").iterdir())) == len(saved_steps(tmp_path))
    words = "text_encoder.words.weight"
    assert torch.equal(
        pipeline.load(tmp_path, best=True).weights[words], saved_tensors(tmp_path, best)[f"weights/{words}"]
    )


def test_a_later_job_without_keep_every_does_not_delete_milestones(features, tmp_path):
    train_toy(features, tmp_path, {"trainer.steps": 7, "checkpoint.keep_every": 2}, callbacks=[SignalDuring(5)])
    train_toy(features, tmp_path, {"trainer.steps": 7, "checkpoint.keep_last": 1})
    assert saved_steps(tmp_path) == [2, 4, 7]


def test_validation_and_saving_do_not_disturb_training(features, tmp_path, unbroken):
    settings = {"trainer.validate_every": 7, "checkpoint.minutes": 0, "checkpoint.keep_last": 99}
    train_toy(features, tmp_path, settings, val_shards=features)
    assert saved_steps(tmp_path) == list(range(1, 21))
    assert_identical_runs(tmp_path, unbroken)


def test_a_background_save_holds_the_step_that_it_names(features, tmp_path):
    for name, background in (("background", True), ("blocking", False)):
        train_toy(
            features, tmp_path / name, {"trainer.steps": 5, "checkpoint.every": 2, "checkpoint.background": background}
        )
    torch.testing.assert_close(
        saved_tensors(tmp_path / "background", 4), saved_tensors(tmp_path / "blocking", 4), rtol=0, atol=0
    )


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped": lambda folder: flip_a_byte(folder / "__0_0.distcp"),
    "missing": lambda folder: (folder / ".metadata").unlink(),
    "cut": lambda folder: (folder / "state.json").write_text('{"format": "vidl'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_used(features, tmp_path, unbroken, damage, caplog):
    run = shutil.copytree(unbroken, tmp_path / "run [1]")
    DAMAGE[damage](run / "checkpoints" / "step-00000020")
    assert train_toy(features, run).finished
    assert "step-00000020 is damaged" in caplog.text and "checkpoint of step 12" in caplog.text
    assert_identical_runs(run, unbroken)


def test_a_run_with_only_damaged_checkpoints_is_not_silently_started_again(features, tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for folder in (run / "checkpoints").iterdir():
        DAMAGE["flipped"](folder)
    with pytest.raises(UserError, match="no checkpoint is whole"):
        train_toy(features, run)
    assert curve(run) == curve(unbroken) and saved_steps(run) == [12, 20]


def test_a_newer_format_is_refused_and_not_taken_for_damage(features, tmp_path, unbroken):
    state = shutil.copytree(unbroken, tmp_path / "run") / "checkpoints" / "step-00000020" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match=r"version 99.*upgrade"):
        train_toy(features, tmp_path / "run")


def test_checkpoint_metadata_cannot_run_code(tmp_path, unbroken):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(unbroken / "checkpoints" / "step-00000020", tmp_path / "checkpoint")
    (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="mkdir"):
        read_tensors(str(folder), ["weights"])
    assert not (tmp_path / "ran").exists()


class FillDisk(AtStep):
    """From here on, the kernel refuses this rank's writes past 20 kB, as a full disk would."""

    def act(self, module):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))


@pytest.mark.slow
def test_a_full_disk_on_one_rank_stops_all_and_harms_no_earlier_checkpoint(features, tmp_path):
    run, settings = tmp_path / "run", {"checkpoint.every": 4, "checkpoint.keep_last": 1}
    launch(2, Case(features, run, settings, [SignalDuring(4)]))
    launch(2, Failing(Case(features, run, settings, [FillDisk(5, rank=1)]), TrainingError, tmp_path / "error"))
    for rank in (0, 1):
        assert "could not save the checkpoint of step 8" in (message := (tmp_path / f"error-{rank}").read_text())
        assert "File too large" in message
    assert [folder.name for folder in (run / "checkpoints").iterdir()] == ["step-00000004"]
    assert train_toy(features, run, settings).finished


def test_checkpoints_at_an_fsspec_url_outlive_the_run_folder(features, tmp_path, unbroken):
    url = f"memory://{tmp_path.name}/checkpoints"
    settings = {"checkpoint.folder": url, "checkpoint.every": 2, "checkpoint.keep_last": 2}
    train_toy(features, tmp_path / "lost", settings, callbacks=[SignalDuring(7)])
    with pytest.raises(UserError, match=f"--checkpoint.folder {url}"):
        train_toy(features, tmp_path / "lost")
    train_toy(features, tmp_path / "new", settings)
    assert curve(tmp_path / "new") == curve(unbroken)[7:]
    assert (tmp_path / "new" / "wandb_id").read_text() == (tmp_path / "lost" / "wandb_id").read_text()
    assert CheckpointStore(url).steps() == [18, 20]
    for source in (tmp_path / "new", url):
        torch.testing.assert_close(pipeline.load(source).weights, pipeline.load(unbroken).weights, rtol=0, atol=0)
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.slow
def test_export_reads_any_strategys_checkpoint_in_one_process(features, tmp_path):
    short = {"trainer.steps": 2, "model.dropout": 0}
    train_toy(features, tmp_path / "one", short)
    launch(2, *(Case(features, tmp_path / name, short | STRATEGIES[name]) for name in ("fsdp", "zero3")))
    for name in ("fsdp", "zero3"):
        assert len(list((tmp_path / name / "checkpoints" / "step-00000002").glob("*.distcp"))) == 2
        pipeline.export(tmp_path / name, tmp_path / f"{name}-export")
        exported = pipeline.load(tmp_path / f"{name}-export").weights
        torch.testing.assert_close(exported, pipeline.load(tmp_path / "one").weights, rtol=0, atol=1e-4)
