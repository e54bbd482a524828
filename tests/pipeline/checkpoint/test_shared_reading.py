"""The ranks of a job read a checkpoint once between them, and agree on what they found."""

import errno
import json
import os
import random
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

import pipeline
from datamodules import UserError
from datamodules.core.errors import StorageError
from datamodules.io import storage
from pipeline.checkpoint.checkpoint import Checkpoint, LoadedCheckpoint
from pipeline.checkpoint.format import WEIGHTS, read_tensors
from pipeline.checkpoint.state import state_text
from pipeline.core.weights import MOMENTS
from pipeline.distributed import spread_files
from pipeline.distributed.cluster import Cluster
from pipeline.hub.exporting import find_spec
from tests.pipeline.checkpoint.test_checkpoints import flip_a_byte
from tests.ranks import STRATEGIES, Case, Failing, SignalDuring, launch
from tests.support import curve, saved_steps, saved_tensors, train_toy

RANKS = 3
OTHER_BYTES = 600_000
"""Allowed for what a job reads besides: shard indexes, package versions and late imports."""
SHORT = {"stages.encoders.steps": 2, "stages.joint.steps": 2, "checkpoint.every": 1, "checkpoint.keep_last": 9}
WIDE = SHORT | {"model.width": 64, "model.feedforward_width": 512}


class Mounted(LocalFileSystem):
    """The disk behind a URL, so that it is read as a remote store is and all ranks see it."""

    protocol = "mounted"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("mounted://"))


fsspec.register_implementation("mounted", Mounted, clobber=True)


def bytes_read():
    """By this thread from any file, as the kernel counts them. Gloo's sockets are not among them."""
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@dataclass(eq=False)
class Measured(Callback):
    """Runs a case, and records what this rank reads before each stage's first step."""

    case: Case

    def __call__(self):
        self.case.callbacks.append(self)
        self.before, self.counts = bytes_read(), []
        self.case()
        (self.case.out / f"read-{os.environ['RANK']}.json").write_text(json.dumps(self.counts))

    def on_train_start(self, trainer, module):
        self.counts.append(bytes_read() - self.before)

    def on_train_end(self, trainer, module):
        self.before = bytes_read()


def reads(run, stage=0):
    return [json.loads((run / f"read-{rank}.json").read_text())[stage] for rank in range(RANKS)]


def folder_of(run, step):
    return run / "checkpoints" / f"step-{step:08d}"


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="the kernel does not count a thread's reads")
def test_each_rank_reads_only_its_share(features, tmp_path):
    saved, export = tmp_path / "saved", tmp_path / "export"
    train_toy(features, saved, WIDE, callbacks=[SignalDuring(1)])
    pipeline.export(saved, export)
    at_url = {"checkpoint.folder": f"mounted://{tmp_path}/url/checkpoints"}
    resumed = {"disk": {}, "url": at_url | STRATEGIES["fsdp"]}
    started = {"run": saved, "checkpoint": folder_of(saved, 1), "exported": export}
    stop = [SignalDuring(1)]
    launch(
        RANKS,
        Case(features, tmp_path / "imports", WIDE | STRATEGIES["fsdp"], stop),
        Case(features, tmp_path / "new", WIDE, stop),
        *(Measured(Case(features, shutil.copytree(saved, tmp_path / n), WIDE | own)) for n, own in resumed.items()),
        *(Measured(Case(features, tmp_path / n, WIDE, [*stop], {"init": init})) for n, init in started.items()),
    )

    def assert_shares(counts, folder):
        share = size_of(folder) / RANKS
        assert share > OTHER_BYTES and all(0.98 * share < count < share + OTHER_BYTES for count in counts), folder

    for name in resumed:
        assert_shares(reads(tmp_path / name), folder_of(tmp_path / name, 1))
        assert_shares(reads(tmp_path / name, stage=1), folder_of(tmp_path / name, 2))
    for name in started:
        assert_shares(reads(tmp_path / name), export if name == "exported" else folder_of(saved, 1))
        torch.testing.assert_close(saved_tensors(tmp_path / name), saved_tensors(tmp_path / "run"), rtol=0, atol=0)
    assert curve(tmp_path / "run") != curve(tmp_path / "new")


@dataclass
class ComparedWithTheLibrary:
    folders: list

    def __call__(self):
        cluster = Cluster.join("cpu", 60, always_group=False)
        spread_files.BLOCK_BYTES = 1000  # Many rounds, and tensors that span several.
        for folder in map(str, self.folders):
            loaded = LoadedCheckpoint.read(folder, cluster, with_moments=True)
            weights = {f"{WEIGHTS}/{name}": tensor for name, tensor in loaded.model().weights.items()}
            torch.testing.assert_close(weights, read_tensors(folder, [WEIGHTS]), rtol=0, atol=0)
            torch.testing.assert_close(loaded.moments, read_tensors(folder, MOMENTS), rtol=0, atol=0)
            assert loaded.tokenizer == Checkpoint.open(folder).model().tokenizer.definition


@pytest.mark.slow
@pytest.mark.acceptance
def test_any_number_of_ranks_reads_the_tensors_that_any_strategy_saved(features, tmp_path, unbroken):
    names = ("ddp", "fsdp", "zero3")
    compare = ComparedWithTheLibrary([folder_of(unbroken, 20), *(folder_of(tmp_path / name, 1) for name in names)])
    launch(2, *(Case(features, tmp_path / name, SHORT | STRATEGIES[name], [SignalDuring(1)]) for name in names))
    launch(RANKS, compare)


@dataclass
class OutOfMemory:
    """The last rank cannot decode a tensor, while the others have many rounds of bytes yet to exchange with it."""

    case: Failing

    def __call__(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(spread_files, "BLOCK_BYTES", 10_000)
            if int(os.environ["RANK"]) == RANKS - 1:
                patch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
            self.case()


@dataclass
class FailingReads:
    """The last rank's reads of tensor files meet this error of the system's."""

    case: Failing
    number: int

    def __call__(self):
        def read_range(location, *arguments):
            if location.endswith(".distcp") and int(os.environ["RANK"]) == RANKS - 1:
                raise OSError(self.number, os.strerror(self.number))
            return working(location, *arguments)

        working = storage._read_range
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "_read_range", read_range)
            patch.setenv("VIDLANG_OUTAGE_SECONDS", "0")
            self.case()


@pytest.mark.slow
def test_all_ranks_act_on_what_one_finds(features, tmp_path):
    train_toy(features, tmp_path / "saved", SHORT)
    names = ("whole", "flipped", "cut", "missing", "all", "failing", "unseen", "full")
    runs = {name: shutil.copytree(tmp_path / "saved", tmp_path / name) for name in names}
    tensors = {name: folder_of(run, 4) / "__0_0.distcp" for name, run in runs.items()}
    shutil.rmtree(tensors["whole"].parent)
    flip_a_byte(tensors["flipped"])  # In the middle, which is rank 1's share.
    os.truncate(tensors["cut"], 1000)
    tensors["missing"].unlink()
    for file in runs["all"].glob("checkpoints/*/*.distcp"):
        flip_a_byte(file)

    def failing(name, error):
        return Failing(Case(features, runs[name], SHORT), error, runs[name] / "error")

    launch(
        RANKS,
        failing("all", UserError),
        FailingReads(failing("failing", StorageError), errno.EIO),
        FailingReads(failing("unseen", StorageError), errno.ENOENT),
        OutOfMemory(failing("full", UserError)),
        *(Case(features, runs[name], SHORT) for name in names[:4]),
    )
    causes = {"all": "no checkpoint is whole", "failing": "Input/output", "unseen": "No such file", "full": "memory"}
    for name, words in causes.items():
        (message,) = {(runs[name] / f"error-{rank}").read_text() for rank in range(RANKS)}
        assert words in message and saved_steps(runs[name]) == [1, 2, 3, 4]
    for name in names[1:4]:
        assert len(list(folder_of(runs[name], 4).glob("*.distcp"))) == RANKS
        torch.testing.assert_close(saved_tensors(runs[name]), saved_tensors(runs["whole"]), rtol=0, atol=0)


@dataclass
class FromOwnCopy:
    case: Case
    copies: list

    def __call__(self):
        self.case.options = {"init": self.copies[int(os.environ["RANK"])]}
        self.case()


@pytest.mark.slow
def test_hosts_with_different_copies_of_an_export_start_from_rank_0s(features, tmp_path, unbroken):
    old, new = tmp_path / "old", tmp_path / "new"
    pipeline.export(folder_of(unbroken, 12), old)
    pipeline.export(folder_of(unbroken, 20), new)
    copies = {"same": [new, new], "different": [new, old]}
    launch(2, *(FromOwnCopy(Case(features, tmp_path / n, SHORT, [SignalDuring(1)]), c) for n, c in copies.items()))
    torch.testing.assert_close(saved_tensors(tmp_path / "different"), saved_tensors(tmp_path / "same"), rtol=0, atol=0)


def test_a_runs_description_comes_from_its_newest_whole_checkpoint(tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    state = folder_of(run, 20) / "state.json"
    fields = json.loads(state.read_text())
    fields["model"]["model"]["width"] = 32
    state.write_text(state_text(fields))
    assert find_spec(run).model.width == 32
    flip_a_byte(folder_of(run, 20) / "__0_0.distcp")
    assert find_spec(run).model.width == 16


@given(st.binary(), st.integers(0, 2**20))
def test_joined_checksums_are_those_of_the_joined_bytes(first, size):
    second = random.Random(size).randbytes(size)
    assert spread_files.joined_checksum(zlib.crc32(first), zlib.crc32(second), size) == zlib.crc32(first + second)
