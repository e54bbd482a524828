"""The installed command, with its own launcher and under torchrun."""

import os
import signal
import sys
from contextlib import ExitStack

import pytest

from launch import exit_codes
from launch.processes.local import vidlang_command
from tests.processes import children, descendants, is_running, started
from tests.ranks import Case, free_port, launch
from tests.support import (
    assert_identical_runs,
    cli,
    saved_steps,
    steps_done,
    toy_arguments,
    wait_for,
    wandb_history,
    wandb_ids,
)
from tests.warm_start import cold

pytestmark = pytest.mark.slow

LONGER = {"trainer.steps": 60, "trainer.workers": 1, "checkpoint.every": 5}


@pytest.fixture(scope="module")
def unbroken_on_two(features, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken_on_two")
    launch(2, Case(features, out, LONGER))
    return out


def test_two_local_ranks_outlast_a_group_signal_a_second_job_and_a_killed_launcher(
    features, tmp_path, unbroken_on_two, capfd
):
    # A user's own modules of our packages' names, in the working folder, must not be imported.
    for name in ("launch", "pipeline"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    run, log = tmp_path / "run", tmp_path / "log"
    command = [
        *vidlang_command(),
        "train",
        *toy_arguments(features, run, LONGER | {"wandb.mode": "auto"}),
        "--devices",
        2,
    ]

    with cold(), started(command, log, cwd=tmp_path) as job:
        wait_for(lambda: steps_done(run) >= 3 or job.poll())
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(120) == exit_codes.STOPPED, log.read_text()
    stopped_at = steps_done(run)
    assert saved_steps(run)[-1] == stopped_at < 60 and "Traceback" not in log.read_text()
    assert wandb_history(run)[-1]["trainer/global_step"] == stopped_at

    with started(command, log, cwd=tmp_path) as job:
        wait_for(lambda: steps_done(run) > stopped_at + 6 or job.poll())
        os.killpg(job.pid, signal.SIGSTOP)
        status, _, errors = cli(capfd, "train", *toy_arguments(features, run, LONGER))
        assert status == 2 and "another job (process" in errors
        os.killpg(job.pid, signal.SIGCONT)
        family = descendants(job.pid)
        job.kill()
        wait_for(lambda: not any(map(is_running, family)), 60)

    with started(command, log, cwd=tmp_path) as job:
        assert job.wait(300) == 0, log.read_text()
    assert_identical_runs(run, unbroken_on_two)
    assert len(set(wandb_ids(run))) == 1


@pytest.mark.cold
def test_a_mistake_on_two_ranks_is_one_message(tmp_path):
    with started(
        [*vidlang_command(), "train", *toy_arguments("nowhere", tmp_path), "--devices", 2], tmp_path / "log"
    ) as job:
        assert job.wait(120) == exit_codes.MISTAKE
    (message,) = (tmp_path / "log").read_text().splitlines()
    assert "found no shards" in message


@pytest.mark.acceptance
def test_two_torchrun_nodes_recover_from_a_killed_rank(features, tmp_path, unbroken_on_two):
    run = tmp_path / "run"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    torchrun += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--local-addr=127.0.0.1",
        "--no-python",
    ]
    command = [*torchrun, vidlang_command()[-1], "train", *toy_arguments(features, run, LONGER)]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with ExitStack() as stack:
        nodes = [stack.enter_context(started(command, tmp_path / f"node{n}", env=environment)) for n in range(2)]
        wait_for(lambda: steps_done(run) >= 12 or nodes[0].poll())
        os.kill(children(nodes[1].pid)[0], signal.SIGKILL)
        statuses = [node.wait(300) for node in nodes]
    logs = "".join((tmp_path / f"node{n}").read_text() for n in range(2))
    assert statuses == [0, 0] and "continuing from" in logs, logs
    assert_identical_runs(run, unbroken_on_two)
