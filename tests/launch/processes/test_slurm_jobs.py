"""What `launch slurm` asks a real Slurm for, and what its script does with each status of stand-in ranks."""

import os
import re
import shlex
import shutil
import sys

import pytest

from launch.arguments import build_parser
from launch.processes import allocation
from launch.subcommands import slurm
from tests.launch.processes.test_slurm import ask, cluster, field, has_ended, submit  # noqa: F401
from tests.support import cli, steps_done, toy_arguments, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

REQUEUE = shlex.join([sys.executable, "-c", "from launch.processes.slurm_task import requeue; requeue()"])
# Once one task fails, srun sends the other SIGTERM. So neither goes on until both ignore it.
IGNORING_SIGTERM = (
    "trap '' TERM; touch $VIDLANG_ENDING_FILE.deaf-$n-$SLURM_PROCID; "
    "until [ -e $VIDLANG_ENDING_FILE.deaf-$n-$((1 - SLURM_PROCID)) ]; do sleep 0.05; done"
)
ON_GPUS = {"trainer.accelerator": "auto", "stages.all.global_batch_size": 16}


@pytest.fixture(autouse=True)
def _empty_queue():
    yield
    ask("scancel", "--user=root")
    wait_for(lambda: not ask("squeue", "--noheader"), 90)


def raising(error):
    """The command line, whose command raises this."""
    code = (
        f"from datamodules.core.errors import *\nfrom launch import cli\ndef fail(options): raise {error}('it broke')\n"
    )
    return shlex.join([sys.executable, "-c", code + "cli.commands.run_check = fail\nexit(cli.main(['check', 'x']))"])


def beside_a_waiting_rank(failing, on_sigterm="exit 75"):
    ready = "$VIDLANG_ENDING_FILE.ready-$n"
    waiting = f"trap '{on_sigterm}' TERM; touch {ready}; sleep 99 & wait"
    return f"if [ $SLURM_PROCID = 0 ]; then {waiting}; else until [ -e {ready} ]; do sleep 0.1; done; {failing}; fi"


def start(folder, ranks, *flags):
    """`ranks` is run by each task. `$n` counts the attempts from 1, over all allocations."""
    options = build_parser().parse_args(["launch", "slurm", "-", "--nodes=2", *flags]).launch
    count = f"echo >> {folder}/attempts-$SLURM_PROCID; n=$(wc -l < {folder}/attempts-$SLURM_PROCID)"
    command = [*slurm.srun(1), "bash", "-c", f"{count}; {ranks}"]
    return slurm.submit(slurm.job_script(options, command, folder, 1, False, 1, "test"), folder)


def finish(job, folder):
    """The job's exit status, its requeues and its attempts. It is spared the wait that follows a requeue."""

    def has_ended_or_is_hurried():
        if field(job, "JobState") == "PENDING" and field(job, "Reason") == "BeginTime":
            ask("scontrol", "update", f"JobId={job}", "StartTime=now+1")
            wait_for(lambda: field(job, "JobState") != "PENDING")
        return has_ended(job)

    wait_for(has_ended_or_is_hurried)
    attempts = len((folder / "attempts-0").read_text())
    return int(field(job, "ExitCode").partition(":")[0]), int(field(job, "Restarts")), attempts


def test_an_outage_is_restarted_then_requeued_a_bounded_number_of_times(tmp_path):
    job = start(tmp_path, f"{IGNORING_SIGTERM}; exit 69", "--restarts=1", "--requeues=1")
    assert finish(job, tmp_path) == (69, 1, 4)
    assert "not requeued more than 1 times in a row" in (tmp_path / f"{job}.log").read_text()


def test_ranks_without_scontrol_are_requeued_by_the_script(tmp_path):
    ranks = f"[ $n = 2 -o $SLURM_PROCID = 1 ] && exit 0; PATH=/nowhere {REQUEUE}; exit 75"
    job = start(tmp_path, ranks, "--requeues=0")
    assert finish(job, tmp_path) == (0, 1, 2)
    assert "could not requeue" not in (tmp_path / f"{job}.log").read_text()


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("ranks", "outcome"),
    [
        pytest.param("[ $n = 2 ] || exit 75", (0, 1, 2), id="stopped in start-up"),
        pytest.param("[ $n = 2 ] || kill -USR1 $$", (0, 1, 2), id="signalled before it could act"),
        pytest.param("[ $n = 2 ] || exit 69", (0, 0, 2), id="a short outage"),
        pytest.param("exit 3", (3, 0, 1), id="given up"),
        pytest.param("exit 1", (1, 0, 2), id="crashing"),
        # srun ends the other ranks with SIGTERM, and reports the highest status.
        pytest.param(beside_a_waiting_rank(raising("StorageOutage"), "-"), (69, 1, 4), id="one rank's outage"),
        pytest.param(beside_a_waiting_rank(raising("UserError")), (2, 0, 1), id="one rank's mistake"),
        pytest.param(beside_a_waiting_rank(raising("MemoryError")), (1, 0, 2), id="one rank's crash"),
        pytest.param(beside_a_waiting_rank("exit 1"), (75, 1, 2), id="a crash that leaves no note"),
        pytest.param(
            f"case $n$SLURM_PROCID in 20) {REQUEUE}; exit 75 ;; 21 | 4?) exit 0 ;; esac; exit 75",
            (0, 3, 4),
            id="a save in between starts the count again",
        ),
    ],
)
def test_each_status_gets_its_restarts_and_requeues(tmp_path, ranks, outcome):
    job = start(
        tmp_path, f"{IGNORING_SIGTERM}; {ranks}" if "sleep" not in ranks else ranks, "--restarts=1", "--requeues=1"
    )
    assert finish(job, tmp_path) == outcome, (tmp_path / f"{job}.log").read_text()


def test_a_cancelled_job_is_not_requeued(tmp_path):
    job = start(tmp_path, f"trap 'exit 75' TERM; touch {tmp_path}/ready-$SLURM_PROCID; sleep 99 & wait")
    wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    ask("scancel", job)
    assert finish(job, tmp_path)[1:] == (0, 1) and field(job, "JobState") == "CANCELLED"


def test_the_last_task_of_an_array_requeues_only_itself(tmp_path):
    both_run = f"touch {tmp_path}/$SLURM_ARRAY_TASK_ID; until [ -e {tmp_path}/0 ]; do sleep 0.1; done"
    script = f"{both_run}; [ $SLURM_JOB_ID = $SLURM_ARRAY_JOB_ID ] && {REQUEUE}; sleep 99"
    job = ask("sbatch", "--parsable", "--array=0-1", f"--output={tmp_path}/log-%a", "--wrap", script).strip()
    wait_for(lambda: field(f"{job}_1", "Restarts") == "1")
    assert (field(f"{job}_0", "JobState"), field(f"{job}_0", "Restarts")) == ("RUNNING", "0")


@pytest.mark.acceptance
def test_a_real_run_whose_ranks_lack_scontrol_is_requeued(features, tmp_path, capfd, monkeypatch):
    (tmp_path / "srun").write_text(f'#!/bin/sh\nexec {shutil.which("srun")} --export=ALL,PATH=/nowhere "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    run = tmp_path / "run"
    job = submit(capfd, *toy_arguments(features, run, {"trainer.steps": 80}))
    wait_for(lambda: steps_done(run) >= 3 or has_ended(job))
    ask("scancel", "--signal=USR1", job)
    wait_for(lambda: has_ended(job), 400)
    assert (field(job, "JobState"), field(job, "Restarts"), steps_done(run)) == ("COMPLETED", "1", 80)


def test_flags_override_the_shells_variables_which_remain_defaults(features, tmp_path, capfd, monkeypatch):
    shell = {"PARTITION": "accelerated", "TIMELIMIT": "7", "NO_REQUEUE": "1", "OUTPUT": "/dev/null", "ARRAY_INX": "0-3"}
    for name, value in (shell | {"GRES": "gpu:4", "GPUS_PER_NODE": "4", "COMMENT": "-", "ACCOUNT": "mine"}).items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    job = submit(capfd, *toy_arguments(features, tmp_path), "--partition=main", "--time=20", "--sbatch=--hold")
    names = "Partition", "TimeLimit", "Requeue", "StdOut", "Account"
    assert [field(job, name) for name in names] == ["main", "00:20:00", "1", f"{tmp_path}/slurm/{job}.log", "mine"]
    assert not re.search("ArrayTaskId|gres", ask("scontrol", "show", "job", job))


@pytest.mark.parametrize(
    ("flags", "shell", "ranks", "gpus"),
    [
        ("--sbatch=--partition=accelerated", {}, 4, "gpu:4"),
        ("", {"SBATCH_PARTITION": "accelerated"}, 4, "gpu:4"),
        ("--partition accelerated --constraint v100", {}, 2, "gpu:2"),
        ("--partition accelerated --sbatch=--constraint=ib&v100", {}, 2, "gpu:2"),
        ("--partition accelerated --sbatch=--exclude=g[1-2]", {}, 2, "gpu:2"),
        ("--partition accelerated --sbatch=--nodelist=g3", {}, 2, "gpu:2"),
        ("--partition accelerated --gres gpu:v100:2", {}, 2, "gpu:v100:2"),
        ("--partition accelerated --sbatch=--gres=gpu:1", {}, 1, "gpu:1"),
        ("--partition accelerated", {"SBATCH_GPUS_PER_NODE": "h100:3"}, 3, "gpu:h100:3"),
        ("--partition accelerated --devices 2", {"SBATCH_GRES": "gpu:4"}, 2, "gpu:2"),
    ],
)
def test_ranks_and_gpus_follow_all_that_was_asked(features, tmp_path, capfd, monkeypatch, flags, shell, ranks, gpus):
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    job = submit(capfd, *toy_arguments(features, tmp_path, ON_GPUS), *flags.split(), "--sbatch=--hold")
    asked = field(job, "Partition"), int(field(job, "NumTasks")), re.sub("gres[:/]", "", field(job, "TresPerNode"))
    assert asked == ("accelerated", 2 * ranks, gpus)
    assert "--trainer.accelerator=cuda" in (tmp_path / "slurm" / "job.sh").read_text()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--constraint a100", "has 0 with --constraint=a100"),
        ("--constraint v100 --devices 4", "with --constraint=v100 (at most 2)"),
        ("--gres gpu:2 --devices 4", "make them agree"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(features, tmp_path, capfd, flags, named):
    arguments = *toy_arguments(features, tmp_path, ON_GPUS), "--nodes=2", "--partition=accelerated", *flags.split()
    status, _, errors = cli(capfd, "launch", "slurm", *arguments)
    assert status == 2 and named in errors


def test_constraints_are_read_as_expressions():
    met = ["v100|h100", "[v100|h100]", "(v100&h100)|ib", "ib&(v100|h100)", "v100&x|ib", "[v100*1&h100*1]"]
    unmet = ["v100", "h10", "ib,v100", "ib&(v100|a100)", "ib|h100&v100"]
    assert [one for one in (*met, *unmet) if allocation._satisfies("h100,ib", one)] == met
