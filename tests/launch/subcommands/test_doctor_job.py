"""`launch slurm doctor`."""

import json
import os
import shlex
import subprocess

import pytest

from launch.arguments import build_parser
from tests.launch.processes.test_slurm import cluster, field, has_ended, submit  # noqa: F401
from tests.support import cli, wait_for


@pytest.fixture
def _no_slurm(tmp_path, monkeypatch):
    (tmp_path / "sinfo").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_no_slurm")
def test_a_dry_run_prints_one_attempt_of_a_command_that_the_parser_takes(tmp_path, capfd):
    flags = ["--nodes", 4, "--devices", 8, "--shards", "my shards", "--checkpoint.folder", "/runs", "--dry_run"]
    status, script, _ = cli(capfd, "launch", "slurm", "doctor", *flags)
    assert status == 0 and [path.name for path in tmp_path.iterdir()] == ["sinfo"]
    assert {"#SBATCH --nodes=4", "#SBATCH --gpus-per-node=8", "#SBATCH --time=10"} <= set(script.splitlines())
    assert "seq 0 0" in script and subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    words = shlex.split(next(line for line in script.splitlines() if line.strip().startswith("srun")))
    options = build_parser().parse_args(words[words.index("doctor") :]).doctor
    asked = options.devices, options.device, options.shards, options["checkpoint.folder"], options.out
    assert asked == (8, "cuda", "my shards", "/runs", str(tmp_path / "vidlang-doctor.json"))


@pytest.mark.usefixtures("_no_slurm")
@pytest.mark.parametrize("flag", ["--steps", "--model.dropout"])
def test_a_flag_of_training_is_refused(capfd, flag):
    status, _, errors = cli(capfd, "launch", "slurm", "doctor", "--nodes", 1, "--dry_run", flag, 1)
    assert status == 2 and f"doctor takes no {flag}" in errors


@pytest.mark.acceptance
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(("flags", "state"), [([], "COMPLETED"), (["--checkpoint.folder", "/proc"], "FAILED")])
def test_two_nodes_write_one_report_and_the_jobs_state_tells_the_result(tmp_path, capfd, monkeypatch, flags, state):
    monkeypatch.chdir(tmp_path)
    job = submit(capfd, "doctor", *flags)
    wait_for(lambda: has_ended(job), 400)
    log = (tmp_path / "vidlang-doctor-slurm" / f"{job}.log").read_text()
    assert field(job, "JobState") == state and log.count("ranks: 2; hosts: 2") == 1, log
    report = json.loads((tmp_path / "vidlang-doctor.json").read_text())
    failed = [row["name"] for row in report["checks"] if row["status"] == "failed"]
    assert [rank["host"] for rank in report["ranks"]] == ["n1", "n2"] and failed == ["save and resume"] * bool(flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["vidlang-doctor-slurm", "vidlang-doctor.json"]
