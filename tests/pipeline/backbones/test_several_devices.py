"""`extract` with one process for each device."""

import importlib
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import pipeline
from datamodules import ShardSet, UserError
from datamodules.core.errors import VidlangError
from datamodules.shards.format.job import Share
from launch.cli import main
from launch.processes.local import reserved_port, vidlang_command
from launch.processes.sharing import local_rank_of, share_of_task
from pipeline.corpus.extraction.processes import in_processes
from tests import cuda_lane
from tests.processes import is_running
from tests.support import cli

TINY = {"weights": "random", "workers": 0}
on_lane = pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.acceptance
def test_two_processes_on_one_host_and_one_on_another_write_the_bytes_of_one(videos, tmp_path, capfd):
    whole = pipeline.extract(videos, "tiny", tmp_path / "one", size=300, **TINY)
    flags = ["--backbone", "tiny", "--weights", "random", "--size", 300, "--out", tmp_path / "two", "--world_size", 2]
    status, output, errors = cli(capfd, "extract", videos, *flags, "--rank", 0, "--devices", 3)
    assert status == 0 and "Wrote 14 videos" in output and "other ranks have 1 shards" in output, errors
    assert errors.count("is coarser than") == errors.count("has 2 for its 3 devices") == errors.count("14/14") == 1
    assert sorted(path.name for path in (tmp_path / "two").glob("*.tar")) == ["shard-000000.tar", "shard-000002.tar"]
    assert pipeline.extract(videos, "tiny", tmp_path / "two", size=300, rank=1, world_size=2, **TINY) == whole
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


IMPORTABLE = """
import json, os, signal, time
from pathlib import Path
from torch import nn

def fail_or_hang(notes, fault, source, device, share, on_record):
    Path(notes, str(os.getpid())).touch()
    while share.rank == 0 or len(os.listdir(notes)) < 2:
        time.sleep(0.02)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise MemoryError("no room on this device")

class Noting(nn.Linear):
    def __init__(self, notes):
        super().__init__(3, 4)
        self.notes = notes

    def forward(self, frames):
        from tests.cuda_lane import counts

        features = super().forward(frames.float().mean((1, 2, 3)))
        Path(self.notes, str(os.getpid())).write_text(json.dumps(sorted(counts().contexts)))
        return features
"""


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """A module that other processes can import quickly, and a folder for their notes."""
    (tmp_path / "importable.py").write_text(IMPORTABLE)
    (tmp_path / "notes").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("importable")
    del sys.modules["importable"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("kill", VidlangError, r"process 1 of 2 \(on cpu\) was ended by SIGKILL"),
        pytest.param(
            "raise", MemoryError, r"(?s)no room.*in fail_or_hang.*process 1 of 2", marks=pytest.mark.acceptance
        ),
    ],
)
def test_a_failure_of_one_process_is_raised_and_ends_the_other(videos, tmp_path, importable, fault, error, message):
    work = partial(importable.fail_or_hang, tmp_path / "notes", fault)
    with pytest.raises(error, match=message):
        in_processes(work, ShardSet(videos), tmp_path / "out", Share(), [torch.device("cpu")] * 2)
    processes = [int(path.name) for path in (tmp_path / "notes").iterdir()]
    assert len(processes) == 2 and not any(map(is_running, processes))


def extract_on_lane(videos, backbone, out):
    return pipeline.extract(videos, backbone, out).videos, cuda_lane.counts().contexts


def extract_as_task(arguments, variables):
    os.environ.update(variables)
    return main(arguments), cuda_lane.counts().contexts


@on_lane
@pytest.mark.slow
def test_by_default_each_gpu_has_a_process_that_touches_no_other(videos, tmp_path, importable):
    own = pipeline.OwnBackbone("noting", partial(importable.Noting, tmp_path / "notes"), "none", size=8)
    assert cuda_lane.run(partial(extract_on_lane, videos, own, tmp_path / "out"), devices=2) == (24, set())
    assert sorted(path.read_text() for path in (tmp_path / "notes").iterdir()) == ["[0]", "[1]"]


SRUN = {"SLURM_PROCID": "2", "SLURM_LOCALID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_TASKS_PER_NODE": "3"}


@on_lane
@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "2", "LOCAL_RANK": "2", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"},
        SRUN,
        SRUN | {"CUDA_VISIBLE_DEVICES": "2"},
    ],
)
def test_a_launchers_task_takes_its_own_gpu_and_shards(videos, tmp_path, variables):
    arguments = ["extract", str(videos), "--backbone=tiny", "--weights=random", f"--out={tmp_path}"]
    assert cuda_lane.run(partial(extract_as_task, arguments, variables), devices=4) == (0, {2})
    assert [path.name for path in tmp_path.glob("*.tar")] == ["shard-000002.tar"]


@pytest.mark.acceptance
def test_processes_go_on_from_finished_shards_and_report_the_whole(videos, tmp_path):
    whole = pipeline.extract(videos, "tiny", tmp_path / "one", **TINY)
    pipeline.extract(videos, "tiny", tmp_path / "two", rank=0, world_size=3, **TINY)
    before = (tmp_path / "two" / "shard-000000.tar").stat()
    assert pipeline.extract(videos, "tiny", tmp_path / "two", devices=2, **TINY) == whole
    assert (tmp_path / "two" / "shard-000000.tar").stat().st_mtime_ns == before.st_mtime_ns
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    with pytest.raises(UserError, match="already holds shards"):
        pipeline.extract(videos, "tiny", tmp_path / "two", devices=2, rate=2, **TINY)


@pytest.mark.acceptance
def test_the_ranks_of_torchrun_write_the_bytes_of_one_process(videos, tmp_path):
    pipeline.extract(videos, "tiny", tmp_path / "one", **TINY)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = ["extract", videos, "--backbone=tiny", "--weights=random", "--out", tmp_path / "two"]
    with reserved_port() as port:
        subprocess.run([*torchrun, f"--master-port={port}", "--no-python", *vidlang_command(), *arguments], check=True)
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_what_processes_cannot_do_is_refused(videos, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="define it at the top of a module"):
        pipeline.extract(videos, pipeline.OwnBackbone("mine", lambda: nn.Flatten(), "none"), tmp_path, devices=2)
    with pytest.raises(UserError, match="--devices is 0"):
        pipeline.extract(videos, "colours", tmp_path, devices=0)
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(UserError, match="the launcher started 1"):
        pipeline.extract(videos, "colours", tmp_path, devices=2)


def test_the_tasks_of_torchrun_and_srun_divide_the_shards():
    torchrun = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    srun = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}
    array = {f"SLURM_ARRAY_TASK_{k}": v for k, v in {"ID": "2", "COUNT": "3", "MIN": "0", "MAX": "2"}.items()}
    assert share_of_task(None, None, torchrun) == share_of_task(None, None, srun) == {"rank": 5, "world_size": 8}
    assert share_of_task(None, None, srun | array) == {"rank": 17, "world_size": 24}
    assert share_of_task(1, 2, srun) == {"rank": 1, "world_size": 2}
    assert share_of_task(None, 1, srun) == share_of_task(None, None, {}) == {"rank": 0, "world_size": 1}


@pytest.mark.parametrize(
    ("task", "per_node", "expected"),
    [("3", "4(x2)", ["3", "4"]), ("0", "2,1", ["0", "2"]), ("0", "1(x16)", []), ("0", "", [])],
)
def test_a_slurm_task_has_a_local_rank_unless_it_is_alone_on_its_node(task, per_node, expected):
    environment = {"SLURM_LOCALID": task, "SLURM_STEP_TASKS_PER_NODE": per_node}
    assert list(local_rank_of(environment).values()) == expected
    assert local_rank_of(environment | {"LOCAL_RANK": "7"}) == {}
