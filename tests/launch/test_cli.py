import json
import subprocess
import sys

import pytest
import yaml

from tests.support import assert_identical_runs, cli, curve, lines, toy_arguments


def test_help_does_not_import_torch():
    code = "import sys, launch.cli as c; c.build_parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_command_line_runs_the_whole_job(features, unbroken, tmp_path, capfd):
    run, export = tmp_path / "my run", tmp_path / "export"
    status, output, _ = cli(
        capfd, "train", *toy_arguments(features, run), "--steps", 20, "--seed", 0, "--checkpoint_every", 9
    )
    assert (status, output) == (0, f"Finished 20 steps in {run}\n")
    assert_identical_runs(run, unbroken)
    assert "torch" in yaml.safe_load((run / "config.yaml").read_text())["run"]["versions"]
    assert cli(capfd, "export", run, "--out", export)[0] == 0
    assert "already holds" in cli(capfd, "export", run, "--out", export)[2]
    scores = json.loads(cli(capfd, "evaluate", "retrieval", export, "--shards", features, "--json")[1])
    assert 0 <= scores["R@1"] <= scores["R@5"] <= scores["R@10"] <= 100 and scores["MedR"] >= 1

    # A run's config.yaml is a recipe, and at a learning rate of zero `--init` keeps the weights' scores.
    flags = "--steps", 1, "--stages.all.learning_rate", 0, "--init", export, "--val_shards", features
    assert cli(capfd, "train", run / "config.yaml", "--shards", features, "--out", tmp_path / "next", *flags)[0] == 0
    assert lines(tmp_path / "next" / "metrics.jsonl")[-1]["val/R@10"] == scores["R@10"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--model.dropuot", "0"], "model.dropuot"),
        (["--stages.joint.global_batch_size", "7"], "use 6 or 8"),
        (["--stages.joint.learning_rate_scales.bert", "1"], "learning_rate_scales.bert"),
        (["--shards", "nowhere"], "nowhere"),
        (["--val_shards", "nowhere"], "nowhere"),
        (["--out", "/dev/null/run"], "cannot write to /dev/null"),
        (["--init", "nowhere"], "nowhere is not an export"),
        (["--video.features", "s3d"], "vidlang extract"),
        (["--video.feature_width", "1024"], "1024 wide"),
        (["--strategy", "horovod"], "horovod"),
        (["--strategy", "fsdp", "--trainer.precision", "fp16"], "bf16"),
        (["--strategy", "fsdp", "--trainer.cuda_graphs", "true"], "--strategy ddp"),
        (["--devices", "0"], "devices"),
        (["--stepz", "3"], "--stepz"),
        (["--trainer.compile"], "needs a value"),
    ],
)
@pytest.mark.parametrize("dry_run", [[], ["--dry_run"]])
def test_a_mistake_exits_2_with_one_message_before_the_first_step(features, tmp_path, capfd, flags, named, dry_run):
    status, output, errors = cli(capfd, "train", *dry_run, *toy_arguments(features, tmp_path / "run"), *flags)
    assert (status, output) == (2, "") and named in errors and len(errors.splitlines()) == 1
    assert not curve(tmp_path / "run")


def test_a_missing_tar_and_a_foreign_folder_are_refused(features, tmp_path, capfd):
    for path in features.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert "shard-000000.tar is missing (7 of 7" in cli(capfd, "train", *toy_arguments(tmp_path, tmp_path / "run"))[2]
    (tmp_path / "config.yaml").write_text("mine: true")
    assert "was not written by a run" in cli(capfd, "train", *toy_arguments(features, tmp_path))[2]
    assert (tmp_path / "config.yaml").read_text() == "mine: true"


def test_a_dry_run_describes_the_job_and_writes_nothing(features, tmp_path, capfd):
    arguments = "train", *toy_arguments(features, tmp_path / "run"), "--dry_run"
    status, output, _ = cli(capfd, *arguments, "--devices", 2, "--stages.all.groups_per_micro_batch", 1)
    assert status == 0 and "micro-batches a step: 3" in output and "zero 3" in output and not list(tmp_path.iterdir())
    assert "each group is split over up to 2 ranks" in cli(capfd, *arguments, "--devices", 6)[1]


def test_too_little_disk_is_refused(features, tmp_path, capfd, monkeypatch):
    import shutil

    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    status, _, errors = cli(capfd, "train", *toy_arguments(features, tmp_path))
    assert status == 2 and "free and a checkpoint takes" in errors


def test_devices_must_match_the_launchers(features, tmp_path, capfd, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "launcher started 2" in cli(capfd, "train", *toy_arguments(features, tmp_path), "--devices", 4)[2]


def test_print_config_shows_the_resolved_recipe(capfd):
    recipe = yaml.safe_load(cli(capfd, "train", "univl/paper", "--print_config", "--model.dropout=0", "--seed", 4)[1])
    assert (recipe["model"]["dropout"], recipe["trainer"]["seed"], recipe["model"]["video_layers"]) == (0, 4, 6)
