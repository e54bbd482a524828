"""`launch slurm`, on a real Slurm of two nodes that listens only on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from launch.processes import allocation
from pipeline import load_recipe
from tests.processes import started
from tests.ranks import Case, free_port, launch
from tests.support import (
    TOY,
    assert_identical_runs,
    cli,
    saved_steps,
    steps_done,
    toy_arguments,
    wait_for,
    wandb_history,
    wandb_ids,
)

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=main Nodes=n1,n2 Default=YES State=UP
# These have no daemon. Slurm still judges and queues a job that asks for them.
GresTypes=gpu
NodeName=g[1-2] NodeAddr=127.0.0.1,127.0.0.1 Port={ports[3]},{ports[4]} CPUs=32 Gres=gpu:h100:4 Features=h100,ib
NodeName=g[3-4] NodeAddr=127.0.0.1,127.0.0.1 Port={ports[5]},{ports[6]} CPUs=32 Gres=gpu:v100:2 Features=v100,ib
PartitionName=accelerated Nodes=g[1-4] State=UP
"""
SETTINGS = {"trainer.steps": 80, "trainer.workers": 1}


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def cluster():
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))) or os.geteuid():
        pytest.skip("needs slurm-wlm and munge, and root to start them")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Short, as socket paths must be.
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        ports = [free_port() for _ in range(7)]
        (folder / "slurm.conf").write_text(
            CONFIG.format(folder=folder, host=socket.gethostname().split(".")[0], ports=ports)
        )
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        stack.enter_context(
            started(["munged", "-F", "--force", *(f"--{k}={folder / v}" for k, v in files.items())], folder / "log")
        )
        wait_for((folder / "munge.socket").exists, 30)
        for daemon in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "n1"], ["slurmd", "-D", "-N", "n2"]):
            stack.enter_context(started(daemon, folder / "log"))
        wait_for(
            lambda: ask("sinfo", "--noheader", "--Node", "--partition=main", "--format=%T").split() == ["idle", "idle"],
            60,
        )
        yield
        ask("scancel", "--user=root")
        wait_for(lambda: not ask("squeue", "--noheader"), 90)


def submit(capfd, *arguments):
    status, output, errors = cli(capfd, "launch", "slurm", *arguments, "--nodes", 2)
    assert status == 0, errors
    return re.search(r"Submitted batch job (\d+)", output)[1]


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", ask("scontrol", "show", "job", job))[1]


def has_ended(job):
    return not ask("squeue", "--noheader", f"--jobs={job}")


@pytest.mark.slow
def test_a_signalled_job_requeues_once_and_ends_as_an_unbroken_one(cluster, features, tmp_path, capfd, monkeypatch):
    awkward = tmp_path / """it's a "run" $(touch ran) `touch ran` 100%j #1"""
    shards, run, recipe = shutil.copytree(features, awkward / "my shards"), awkward / "run one", awkward / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(load_recipe("univl/tiny", TOY | SETTINGS).to_dict(), sort_keys=False))
    monkeypatch.chdir(awkward)
    job = submit(
        capfd, recipe, "--shards", shards.name, "--out", run, "--wandb.mode", "offline", "--sbatch=--comment=a 'b' c"
    )
    recipe.write_text("edited: while the job waits")

    wait_for(lambda: steps_done(run) >= 3 or has_ended(job))
    ask("scancel", "--signal=USR1", job)
    wait_for(lambda: has_ended(job), 400)
    log = (run / "slurm" / f"{job}.log").read_text()
    assert (field(job, "JobState"), field(job, "Restarts")) == ("COMPLETED", "1"), log
    assert log.count("Stopped and saved") == log.count("continuing from") == 1 and not (awkward / "ran").exists()
    assert len(list(run.glob("wandb/offline-run-*"))) == 2 and len(set(wandb_ids(run))) == 1
    assert [row["trainer/global_step"] for row in wandb_history(run)] == list(range(1, 81))
    launch(2, Case(features, tmp_path / "unbroken", SETTINGS))
    assert_identical_runs(run, tmp_path / "unbroken")


@pytest.mark.acceptance
def test_a_comparison_is_a_job_for_each_model_and_survives_a_requeue(cluster, features, tmp_path, capfd):
    models = {"univl": {"recipe": "univl/tiny", "overrides": TOY}, "vatt": "vatt/tiny"}  # VATT finds no pixels.
    plan, out = tmp_path / "plan.yaml", tmp_path / "out"
    plan.write_text(yaml.safe_dump({"models": models, "budget": {"steps": 80}, "tasks": {"retrieval": {}}}))
    command = ["compare", plan, "--shards", features, "--test_shards", features, "--out", out, "--nodes", 2]
    jobs = re.findall(r"Submitted \S+ as Slurm job (\d+)", cli(capfd, *command)[1])
    assert len(jobs) == 2 and cli(capfd, *command)[1].count("is still Slurm job") == 2
    run = out / "univl" / "seed-0" / "pretraining"
    wait_for(lambda: steps_done(run) >= 3 or has_ended(jobs[0]))
    ask("scancel", "--signal=USR1", jobs[0])
    wait_for(lambda: all(map(has_ended, jobs)), 500)
    rows = json.loads((out / "results.json").read_text())
    assert [row["status"] for row in rows] == ["ok", "failed"] and "learns from pixels" in rows[1]["error"]
    assert (field(jobs[0], "JobState"), field(jobs[0], "Restarts")) == ("COMPLETED", "1")
    assert yaml.safe_load((run / "config.yaml").read_text())["run"]["ranks"] == 2 and steps_done(run) == 80


@pytest.mark.acceptance
def test_a_cancelled_job_saves_and_stays_cancelled(cluster, features, tmp_path, capfd):
    job = submit(capfd, *toy_arguments(features, tmp_path, {"trainer.steps": 100_000, "trainer.compile": False}))
    wait_for(lambda: steps_done(tmp_path) >= 3 or has_ended(job))
    ask("scancel", job)
    wait_for(lambda: has_ended(job), 90)
    assert (field(job, "JobState"), field(job, "Restarts")) == ("CANCELLED", "0")
    assert saved_steps(tmp_path) == [steps_done(tmp_path)]


@pytest.mark.acceptance
def test_a_crashed_rank_is_restarted_within_the_allocation(cluster, features, tmp_path, capfd):
    job = submit(capfd, *toy_arguments(features, tmp_path, SETTINGS | {"checkpoint.every": 5}))
    wait_for(lambda: saved_steps(tmp_path) or has_ended(job))
    os.kill(int((tmp_path / ".lock").read_text().split()[1]), 9)
    wait_for(lambda: has_ended(job), 300)
    assert (field(job, "JobState"), field(job, "Restarts"), steps_done(tmp_path)) == ("COMPLETED", "0", 80)
    assert "continuing from" in (tmp_path / "slurm" / f"{job}.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--nodes", 3], "the partition has 2"),
        (["--nodes", 2, "--partition", "gpu"], "one of accelerated, main"),
        (["--nodes", 2, "--trainer.accelerator", "cuda"], "no 2 nodes with 1 GPUs"),
        (["--nodes", 2, "--time", "soon"], "sbatch refused"),
        (["--nodes", 2, "--account", "a\ntouch ran"], "line breaks"),
    ],
)
def test_what_the_cluster_cannot_give_is_refused(cluster, features, tmp_path, capfd, flags, named):
    status, _, errors = cli(capfd, "launch", "slurm", *toy_arguments(features, tmp_path), *flags)
    assert status == 2 and named in errors and not ask("squeue", "--noheader")


def test_a_dry_run_prints_the_script_for_the_partitions_gpus(features, tmp_path, capfd, monkeypatch):
    sinfo = tmp_path / "sinfo"
    rows = ["big* a gpu:h100:4(S:0,1) x", "big* b gpu:2,gpu:a100:2,nic:9 x", "big* c (null) x", "other d gpu:8 x"]
    sinfo.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    sinfo.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert allocation._gpus_by_node({}) == [4, 4, 0]
    settings = {"trainer.accelerator": "auto", "stages.all.global_batch_size": 16}
    arguments = "launch", "slurm", *toy_arguments(features, tmp_path / "run", settings), "--dry_run"
    status, script, _ = cli(capfd, *arguments, "--nodes", 2)
    assert status == 0 and not (tmp_path / "run").exists()
    assert {"#SBATCH --nodes=2", "#SBATCH --ntasks-per-node=4", "#SBATCH --gpus-per-node=4"} <= set(script.splitlines())
    assert "--trainer.accelerator=cuda" in script
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    assert "split over up to 2 ranks" in cli(capfd, *arguments, "--nodes", 2, "--stages.all.group_size", 4)[2]
