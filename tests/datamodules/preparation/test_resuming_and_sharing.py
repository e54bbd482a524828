"""`prepare` and `extract` give one result, however they are killed or split."""

import itertools
import os
import shutil
import signal
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from datamodules import ShardSet, UserError, prepare
from datamodules.shards.format import job
from launch.processes.local import vidlang_command
from launch.processes.sharing import share_of
from tests.datamodules.sources import contents, identities, prepare_features, run_together, write_features, write_table
from tests.processes import descendants, is_running, started
from tests.support import cli, wait_for

TINY = {"weights": "random", "workers": 0}


@pytest.fixture
def table(tmp_path):
    """Eight videos, of which one is missing and one is bad."""
    table = write_features(tmp_path / "sources", 8, missing=[2])
    np.save(table.parent / "v5.npy", np.full((3, 4), np.nan))
    return table


def killed_at(step, folder, function):
    """Run `function`, and die just before its `step`-th change to what lies in `folder`."""
    steps = itertools.count()

    def hook(event, arguments):
        writes = event == "open" and "w" in str(arguments[1])
        changes = event in ("os.mkdir", "os.rename") or writes
        if ((changes and str(folder) in str(arguments[0])) or event in ("os.remove", "os.rmdir")) and next(
            steps
        ) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    function()


def test_a_kill_before_any_change_on_disk_loses_no_shard_and_changes_no_byte(table, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    report = prepare_features(table, tmp_path / "unbroken", shard_records=4)
    expected, states = contents(tmp_path / "unbroken"), set()
    for step in itertools.count():
        out = tmp_path / f"out{step}"
        run = partial(prepare_features, table, out, shard_records=4)
        if run_together(partial(killed_at, step, out, run)) == [0]:
            break
        visible = {name: data for name, data in contents(out).items() if name[0] != "."} if out.exists() else {}
        assert visible.items() <= expected.items()
        finished = identities(out)
        states.add((len(finished), "manifest.json" in visible))
        assert run() == report and contents(out) == expected and finished.items() <= identities(out).items()
    assert states == {(0, False), (1, False), (2, False), (2, True)}


@pytest.mark.slow
def test_the_command_goes_on_after_sigkill_and_leaves_no_worker(synthetic, tmp_path, capfd):
    arguments = ["prepare", "table", "--annotations", synthetic, "--videos", synthetic.parent, "--shard_records", 1]
    arguments += ["--workers", 1, "--out"]
    out = tmp_path / "out"
    with started([*vidlang_command(), *arguments, out], tmp_path / "log", env=os.environ | {"TMPDIR": tmp_path}) as run:
        wait_for(lambda: identities(out))
        workers = descendants(run.pid)
        run.kill()
    wait_for(lambda: not any(map(is_running, workers)), 10)
    finished = identities(out)
    assert workers and len(finished) < 24
    status, output, errors = cli(capfd, *arguments, out)
    assert status == 0 and "24 videos" in output and f"{len(finished)} of 24 shards are finished" in errors
    cli(capfd, *arguments, tmp_path / "unbroken")
    assert contents(out) == contents(tmp_path / "unbroken") and finished.items() <= identities(out).items()


@pytest.mark.parametrize("ranks", [[0, 1], [0, 1, 2], [0, 1, 2, 3, 4, 5]])
def test_hosts_that_run_at_once_write_what_one_host_does(table, tmp_path, ranks):
    prepare_features(table, tmp_path / "one", shard_records=2)
    for attempt in range(3):
        out = tmp_path / f"many{attempt}"
        run = partial(prepare_features, table, out, shard_records=2, world_size=len(ranks))
        assert run_together(*(partial(run, rank=rank) for rank in ranks)) == [0] * len(ranks)
        assert contents(out) == contents(tmp_path / "one")


@settings(max_examples=10)
@given(st.lists(st.integers(1, 5).flatmap(lambda size: st.tuples(st.integers(0, size - 1), st.just(size))), max_size=5))
def test_any_shares_in_any_order_add_up_and_the_last_writes_the_manifest(tmp_path_factory, shares):
    folder = tmp_path_factory.mktemp("shares")
    table, done = write_features(folder / "sources", 5), set()
    for rank, size in [*shares, (0, 1)]:
        before = identities(folder / "out")
        report = prepare_features(table, folder / "out", shard_records=1, rank=rank, world_size=size)
        done |= set(range(rank, 5, size))
        assert report.unfinished_shards == 5 - len(done) and before.items() <= identities(folder / "out").items()
        assert (folder / "out" / "manifest.json").exists() == (len(done) == 5)
    assert prepare_features(table, folder / "one", shard_records=1) == report
    assert contents(folder / "out") == contents(folder / "one")


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("change", ["caption", "file", "arrival", "rate", "shard_records"])
def test_other_settings_or_inputs_are_refused_and_nothing_is_lost(table, tmp_path, change, world_size):
    out, options = tmp_path / "out", {"shard_records": 2}
    prepare_features(table, out, world_size=world_size, **options)
    before = contents(out)
    if change == "caption":
        table.write_text(table.read_text().replace("about v7", "about it"))
    elif change in ("file", "arrival"):
        np.save(table.parent / ("v7.npy" if change == "file" else "v2.npy"), np.ones((99, 4)))
    else:
        options[change] = 3
    named = f"{change} was" if change in options else "other inputs"
    with pytest.raises(UserError, match=named if world_size == 2 else "already holds shards"):
        prepare_features(table, out, **options)
    assert contents(out) == before


def test_annotations_that_change_during_the_run_stop_it(table, tmp_path, monkeypatch):
    claim = job.ShardJob._claim
    monkeypatch.setattr(job.ShardJob, "_claim", lambda self: (claim(self), write_table(table, ["v0", "v1", "v3"])))
    with pytest.raises(UserError, match="changed while"):
        prepare_features(table, tmp_path / "out", shard_records=2)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_a_second_process_of_one_rank_takes_over(table, tmp_path, monkeypatch):
    write = job.write_shard

    def overtaken(path, records):
        monkeypatch.setattr(job, "write_shard", write)
        prepare_features(table, tmp_path / "out", shard_records=2, world_size=2)
        return write(path, records)

    monkeypatch.setattr(job, "write_shard", overtaken)
    with pytest.raises(UserError, match="another process took over"):
        prepare_features(table, tmp_path / "out", shard_records=2, world_size=2)
    assert prepare_features(table, tmp_path / "out", shard_records=2).videos == 6


def test_a_command_that_stored_nothing_can_be_corrected(synthetic, tmp_path):
    table = write_table(tmp_path / "table.csv", ["clip0000.mp4"])
    with pytest.raises(UserError, match="none of the 1 videos"):
        prepare("table", table, tmp_path, tmp_path / "out", workers=0)
    assert prepare("table", table, synthetic.parent, tmp_path / "out", workers=0).videos == 1


def test_extract_is_split_killed_and_resumed_to_the_same_bytes(videos, tmp_path):
    report = pipeline.extract(videos, "tiny", tmp_path / "one", **TINY)
    out = tmp_path / "many"
    run = partial(pipeline.extract, videos, "tiny", out, **TINY)
    assert run(rank=1, world_size=2).unfinished_shards == 2
    with pytest.raises(UserError, match=r"rate was 1\.0, not 2"):
        run(rate=2)
    with pytest.raises(UserError, match="other inputs"):
        pipeline.extract(videos / "shard-000001.tar", "tiny", out, **TINY)
    for step in itertools.count(12, 4):
        assert run_together(partial(killed_at, step, out, run)) == [-signal.SIGKILL]
        if len(finished := identities(out)) == 2:
            break
    assert run(workers=1) == report and finished.items() <= identities(out).items()
    assert contents(out) == contents(tmp_path / "one")


def test_a_shard_whose_videos_are_all_bad_is_empty_and_still_extracts(synthetic, tmp_path):
    for name in ("a", "c"):
        shutil.copy(synthetic.parent / "clip0000.mp4", tmp_path / f"{name}.mp4")
    (tmp_path / "b.mp4").write_text("gone")
    prepare("table", write_table(tmp_path / "t.csv", "abc"), tmp_path, tmp_path / "shards", shard_records=1, workers=0)
    pipeline.extract(tmp_path / "shards", "colours", tmp_path / "out", workers=0)
    assert ShardSet(tmp_path / "out").counts.tolist() == [1, 0, 1]


def array(task, count, first, last, step=1):
    names = ("ID", "COUNT", "MIN", "MAX", "STEP")
    return {f"SLURM_ARRAY_TASK_{n}": str(v) for n, v in zip(names, (task, count, first, last, step), strict=True)}


def test_a_slurm_array_splits_the_commands_but_not_the_python_api(table, tmp_path, capfd, monkeypatch):
    source = "table", "--annotations", table, "--features", table.parent, "--extractor", "toy", "--rate", 1
    commands = [("prepare", *source, "--shard_records", 2), ("extract", tmp_path / "prepare", "--backbone", "verbs")]
    for command, task in itertools.product(commands, (3, 1, 2)):
        for name, value in array(task, 3, 1, 3).items():
            monkeypatch.setenv(name, value)
        status, output, _ = cli(capfd, *command, "--out", tmp_path / command[0])
        assert status == 0 and ("other ranks have" in output) == (task != 2)
    prepare_features(table, tmp_path / "api", shard_records=2)
    pipeline.extract(tmp_path / "prepare", "verbs", tmp_path / "api verbs")
    assert contents(tmp_path / "api") == contents(tmp_path / "prepare")
    assert contents(tmp_path / "api verbs") == contents(tmp_path / "extract")


def test_shares_come_from_flags_before_variables_and_unclear_ones_are_refused():
    assert share_of(None, None, array(6, 4, 2, 8, step=2)) == {"rank": 2, "world_size": 4}
    assert share_of(None, None, array(7, 1, 7, 7)) == share_of(None, 1, array(1, 2, 0, 1)) == share_of(None, None, {})
    assert share_of(5, 9, array(1, 2, 0, 1)) == {"rank": 5, "world_size": 9}
    for arguments in ((None, None, array(3, 3, 0, 7)), (None, None, {"SLURM_ARRAY_TASK_ID": "1"}), (1, None, {})):
        with pytest.raises(UserError, match="--rank and --world_size"):
            share_of(*arguments)
    with pytest.raises(UserError, match="ranks count from 0"):
        job.Share(2, 2)
