"""Training goes on past videos that are corrupt, or that hang or crash their decoder."""

import builtins
import gc
import io
import os
import shutil
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from benchmarks.loopback import serving
from datamodules import ShardSet, prepare
from datamodules.batches.clip_readers import FrameReader, RowGrid
from datamodules.batches.phases import in_phases
from datamodules.core.errors import VidlangError
from datamodules.evaluation_data import read_clips
from datamodules.media.decoding.track import VideoTrack
from datamodules.shards.format.writer import Problem
from datamodules.workers.shared_memory import Wrapper, unwrap, wrap
from pipeline.runs.state import TrainingError
from pipeline.training.callbacks.skips import RecentSkips
from tests.datamodules.faults import crash, hang
from tests.datamodules.media.clips import encode, numbered_frames
from tests.datamodules.samples import Plain, open_descriptors, sampled_from
from tests.datamodules.sources import write_table
from tests.ranks import Case, KillAfter, RecordKeys, launch
from tests.support import (
    assert_identical_runs,
    lines,
    saved_steps,
    train_toy,
    wait_for,
    wandb_history,
    write_feature_shards,
)

DEADLINE = 2  # Far above any pause of a sound record on a busy machine.
HUNG = "its decoder hung, and was killed after 2 s without a frame"


@pytest.mark.parametrize("wrap", [wrap, Wrapper().wrap], ids=["new file", "kept file"])
def test_shared_memory_keeps_types_shapes_and_shared_tensors(wrap):
    shared = torch.arange(3)
    tensors = [shared, shared, torch.empty(0, 4), torch.tensor(2.5), torch.eye(3)[:, 1:].T, torch.ones(2).bfloat16()]
    found, array = unwrap(wrap((tensors, np.arange(5, dtype=np.float16))))
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert found[0] is found[1] and found[0].add_(1)[0] == 1 and array.tolist() == [0, 1, 2, 3, 4]


def test_shared_memory_is_used_again_only_when_no_view_of_it_is_left():
    wrapper, rng, held, files = Wrapper(), np.random.default_rng(0), {}, []
    for number in range(200):
        descriptor = wrapper.wrap(torch.full((int(rng.integers(2, 40 * number + 3)),), number))
        files.append(os.fstat(descriptor).st_ino)
        held[number] = unwrap(descriptor)[1:].numpy()
        while len(held) > (20 if number > 150 else 3):
            del held[rng.choice(list(held))]
        assert all((view == own).all() for own, view in held.items())
    assert len(set(files[:150])) == 4


def test_batches_arrive_where_files_cannot_be_locked(monkeypatch):
    def refuse(*arguments):
        raise OSError("no locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    wrapper = Wrapper()
    assert [one.item() for one in [unwrap(wrapper.wrap(torch.tensor(n))) for n in range(9)]] == list(range(9))


def test_batches_that_the_trainer_keeps_stay_as_they_came_and_no_descriptor_is_left(features):
    class Arrays(Plain):
        def collate(self, groups):
            return np.frombuffer(b"".join(rows for _, rows in groups[0]), np.uint8).copy()

    def sampled(workers):
        return [batch.tolist() for _, batch, _ in sampled_from(features, 30, collator=Arrays(), workers=workers)]

    assert sampled(2) == sampled(0)
    gc.collect()
    before = open_descriptors()
    sampled(2)
    gc.collect()
    wait_for(lambda: open_descriptors() <= before, 10)  # Threads of the DataLoader's queues close their pipes.


@dataclass
class Faulty(Plain):
    faults: dict

    def sample(self, stored, rng):
        sample = super().sample(stored, rng)
        return self.faults.get(stored.key, lambda: sample)()


class FaultyInPhases(Faulty):
    @in_phases
    def sample(self, stored, rng):
        sample = Plain.sample(self, stored, rng)
        yield
        self.faults.get(stored.key, lambda: None)()
        yield
        return sample


@pytest.mark.parametrize(("remote", "kind"), [(False, Faulty), (True, Faulty), (False, FaultyInPhases)])
def test_a_hang_or_a_crash_costs_only_its_record(features, remote, kind):
    first, second = sampled_from(features, 1)[0][0][2], sampled_from(features, 3)[2][0][5]
    with serving(features, latency=0.01) as server:
        collator = kind({first: hang, second: crash})
        found = sampled_from(server.url if remote else features, collator=collator, workers=2, decode_deadline=DEADLINE)
    skips = [skip for _, _, some in found for skip in some]
    assert {skip.key: skip.reason for skip in skips} == {
        first: HUNG,
        second: "its decoder crashed (Segmentation fault)",
    }
    assert found == sampled_from(features, known_skips={(skip.position, skip.key): skip.reason for skip in skips})


def test_a_process_that_dies_once_costs_no_record(features, tmp_path):
    class DiesOnce(Plain):
        def sample(self, stored, rng):
            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return super().sample(stored, rng)

    assert sampled_from(features, collator=DiesOnce(), workers=1) == sampled_from(features)


@pytest.mark.parametrize(
    ("fault", "error", "message"), [(crash, VidlangError, "keeps dying"), (lambda: 1 / 0, RuntimeError, "ZeroDivision")]
)
def test_a_failure_that_is_no_records_stops_the_run(features, fault, error, message):
    class Broken(Plain):
        def collate(self, groups):
            fault()

    with pytest.raises(error, match=message):
        sampled_from(features, collator=Broken(), workers=1)


def test_a_loader_process_never_frees_the_garbage_that_it_inherits(features, tmp_path):
    class Decoder:
        def __del__(self):
            (tmp_path / f"freed-by-{os.getpid()}").touch()

    class Collecting(Plain):
        def collate(self, groups):
            gc.collect()

    gc.disable()
    try:
        garbage = Decoder()
        garbage.cycle = garbage
        del garbage
        sampled_from(features, 1, collator=Collecting(), workers=1)
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [f"freed-by-{os.getpid()}"]


def hang_on_wide_videos():
    measure = VideoTrack._measure
    return lambda track: hang() if track.decoder.width == 40 else measure(track)


def hanging_decoder():
    VideoTrack._measure = hang_on_wide_videos()


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Forty videos: two corrupt, and one that `hanging_decoder` hangs on."""
    folder, names = tmp_path_factory.mktemp("hostile"), [f"v{number:02d}" for number in range(40)]
    for number, name in enumerate(names):
        side = 40 if number == 7 else 32
        (folder / f"{name}.mp4").write_bytes(encode(numbered_frames(4 + number % 5, side, side)))
    shards = folder / "shards"
    prepare("table", write_table(folder / "t.csv", names), folder, shards, encoding=None, shard_records=16, workers=0)
    for number in (3, 30):
        stored = ShardSet(shards)[number]
        with open(stored.tar.location, "r+b") as tar:  # noqa: PTH123
            tar.seek(stored.members["mp4"][0], io.SEEK_SET)
            tar.write(np.random.default_rng(number).bytes(stored.members["mp4"][1]))
    return shards


def test_evaluation_names_a_video_that_hangs(hostile, monkeypatch):
    monkeypatch.setattr(VideoTrack, "_measure", hang_on_wide_videos())
    clips = list(
        read_clips(ShardSet(hostile), FrameReader(RowGrid(1, 2), 16, 1), range(4, 12), workers=1, deadline=DEADLINE)
    )
    assert len(clips) == 8 and [clip for clip in clips if isinstance(clip, Problem)] == [Problem("v07", HUNG)]


def test_a_slow_import_of_the_decoder_costs_no_record(hostile, monkeypatch):
    usual, imported = builtins.__import__, []

    def slow_at_first(name, *arguments, **options):
        if name == "av" and not imported:
            imported.append(name)
            time.sleep(1.5 * DEADLINE)
        return usual(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", slow_at_first)
    (clip,) = read_clips(ShardSet(hostile), FrameReader(RowGrid(1, 2), 16, 1), [0], workers=1, deadline=DEADLINE)
    assert not isinstance(clip, Problem)


@pytest.mark.slow
def test_two_ranks_finish_and_resume_exactly_on_hostile_shards(hostile, tmp_path):
    whole, parts, seen = tmp_path / "whole", tmp_path / "parts", RecordKeys(tmp_path / "keys")
    keys = {"trainer.steps": 10, "trainer.workers": 1, "trainer.decode_deadline": DEADLINE, "checkpoint.every": 3}
    launch(
        2,
        hanging_decoder,
        Case(hostile, whole, keys, [seen]),
        Case(hostile, parts, keys, [KillAfter(5, run=parts, saved=3)]),
        expect=-9,
    )
    launch(2, hanging_decoder, Case(hostile, parts, keys))
    assert_identical_runs(parts, whole)
    skipped = lines(whole / "skipped.jsonl")
    assert skipped == lines(parts / "skipped.jsonl") and {line["key"] for line in skipped} == {"v03", "v07", "v30"}
    assert {line["reason"] for line in skipped if line["key"] == "v07"} == {HUNG}
    steps = seen.by_step().values()
    assert [len(step) for step in steps] == [10] * 10 and not {"v03", "v07", "v30"} & {
        k for step in steps for k in step
    }


def test_too_many_skips_save_and_stop_the_run_and_reach_wandb(tmp_path):
    spoilt = {f"v{number}" for number in range(0, 20, 2)}
    shards, run = write_feature_shards(tmp_path / "shards", [20], spoil=spoilt), tmp_path / "run"
    with pytest.raises(TrainingError, match=r"over trainer\.max_skip_rate 0\.2"):
        train_toy(shards, run, {"wandb.mode": "offline"})
    skipped = lines(run / "skipped.jsonl")
    assert saved_steps(run) == [skipped[-1]["step"]] and skipped[-1]["step"] < 6
    reported = {row["skipped/key"]: row["skipped/reason"] for row in wandb_history(run) if "skipped/key" in row}
    assert reported == {line["key"]: line["reason"] for line in skipped}
    shutil.rmtree(run / "wandb")
    assert train_toy(shards, run, {"trainer.max_skip_rate": 0.9}).finished


def test_a_long_good_past_does_not_hide_new_skips():
    skips = RecentSkips()
    for _ in range(10_000):
        skips.add(1, 10)
    assert not skips.exceed(0.2)
    for _ in range(20):
        skips.add(10, 10)
    assert skips.exceed(0.2)
