"""The README and the tutorial, as written and in order, in a folder that holds only a user's videos and table."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launch import exit_codes
from launch.subcommands.demo_clips import shuffled_scenes, write_clips
from tests.acceptance.test_documented_commands import commands_in
from tests.launch.processes.test_slurm import cluster, field, has_ended  # noqa: F401
from tests.processes import started
from tests.support import cli, lines, steps_done, wait_for, wandb_history, wandb_ids
from tests.test_docs import ROOT
from tests.wandb_server import WandbServer

README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)[1]


@pytest.fixture
def own_videos(tmp_path, monkeypatch):
    """The working folder. Its table is the tutorial's, with rows for more videos: 14 to train on, and 4 + 4 aside."""
    rows = list(csv.reader(block(TUTORIAL, "csv").splitlines()))
    scenes = shuffled_scenes(0)[:22]
    splits = 13 * ["train"] + 3 * ["val", "test"]
    rows += [[f"{n}.mp4", scenes[n].captions()[0], split] for n, split in enumerate(splits)]
    clips = sorted(write_clips(tmp_path / "clips", scenes, seed=0).parent.glob("*.mp4"))
    folder = tmp_path / "work"
    for clip, name in zip(clips, sorted({row[0] for row in rows[1:]}), strict=True):
        (folder / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(clip, folder / "videos" / name)
    with (folder / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    monkeypatch.chdir(folder)


@pytest.mark.usefixtures("own_videos")
def test_the_readme_runs_as_written(capfd):
    for command in commands_in(README):
        status, _, errors = cli(capfd, *shlex.split(command, comments=True)[1:])
        assert status == 0, f"{command}\n{errors}"
    exec(block(README, "python"), {})
    found, caption = capfd.readouterr().out.splitlines()
    assert found.count(".mp4") == 3 and caption.startswith("[")


def shell(command, **options):
    done = subprocess.run(["bash", "-c", command], stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done.stdout


def interrupt(command, run, log):
    """As Ctrl-C does, which signals the whole process group."""
    with started(["bash", "-c", command], log) as job:
        wait_for(lambda: steps_done(run) or job.poll() is not None, 600)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(300) == exit_codes.STOPPED, log.read_text()


@pytest.mark.acceptance
@pytest.mark.timeout(3000)
@pytest.mark.usefixtures("own_videos", "cluster")
def test_the_tutorial_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    first, submitted, printed = Path("runs/first"), Path("runs/cluster"), {}
    for command in commands_in(TUTORIAL):
        if command.startswith("vidlang train") and not first.exists():
            interrupt(command, first, tmp_path / "log")
        elif command == "wandb login":  # It needs a server. The jobs stay offline.
            with WandbServer(tmp_path / "home") as server:
                shell(command, env=os.environ | server.environment)
        else:
            printed[command] = shell(command)

    def output_of(start):
        [output] = [output for command, output in printed.items() if command.startswith(f"vidlang {start}")]
        return output

    assert output_of("status runs/first").startswith("stopped")
    events = [event["event"] for event in lines(first / "events.jsonl") if event["event"] != "saved"]
    assert events == ["started", "stopped", "started", "finished", "started", "finished"]
    assert steps_done(first) == wandb_history(first)[-1]["trainer/global_step"] == 120
    assert all(score in output_of("evaluate") for score in ("R@1", "R@5", "R@10", "MedR"))
    assert output_of("search").count(".mp4") == 3

    job = re.search(r"Submitted batch job (\d+)", output_of("launch"))[1]
    wait_for(lambda: has_ended(job), 2000, pause=1)
    assert field(job, "JobState") == "COMPLETED", (submitted / "slurm" / f"{job}.log").read_text()
    assert yaml.safe_load((submitted / "config.yaml").read_text())["run"]["ranks"] == 2
    status = json.loads(shell("vidlang status runs/cluster --json"))
    assert status["state"] == "finished" and status["step"] == wandb_history(submitted)[-1]["trainer/global_step"]
    assert len(set(wandb_ids(submitted))) == 1
    for command in commands_in(TUTORIAL):  # The page's last instruction.
        if command.startswith(("vidlang evaluate", "vidlang export")):
            shell(command.replace("runs/first", "runs/cluster").replace("model/", "cluster-model/"))
