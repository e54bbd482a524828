"""A source that goes away during `prepare` or `extract` is no bad video: the job stops, and a rerun loses nothing."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pipeline
from datamodules import StorageError, prepare
from datamodules.core.errors import VidlangError
from datamodules.preparation.media_files import MediaFiles
from datamodules.shards.format import job
from tests.datamodules.sources import contents, identities, prepare_features, rows_of, write_features, write_table
from tests.support import cli


@pytest.fixture
def mount(synthetic, tmp_path):
    """The videos a to f, of which b was never there and c is bad. Their table lies outside."""
    (tmp_path / "mount").mkdir()
    for name in "adef":
        shutil.copy(synthetic.parent / "clip0000.mp4", tmp_path / "mount" / f"{name}.mp4")
    (tmp_path / "mount" / "c.mp4").write_text("not a video")
    write_table(tmp_path / "table.csv", "abcdef")
    return tmp_path / "mount"


def drop(mount):
    mount.rename(mount.with_name("away"))
    mount.mkdir()


def restore(mount):
    mount.with_name("away").replace(mount)


def once_after(monkeypatch, owner, name, action):
    original, pending = getattr(owner, name), [action]

    def replaced(*arguments):
        result = original(*arguments)
        if pending:
            pending.pop()()
        return result

    monkeypatch.setattr(owner, name, replaced)


def prepare_videos(mount, out, **options):
    options = {"shard_records": 1, "workers": 0} | options
    return prepare("table", mount.parent / "table.csv", mount, mount.parent / out, **options)


@pytest.mark.parametrize("flags", [["--workers", 0], ["--workers", 1], ["--workers", 1, "--keep_source"]])
def test_a_mount_that_drops_stops_the_command_and_a_rerun_stores_the_rest(mount, tmp_path, capfd, monkeypatch, flags):
    command = (
        "prepare",
        "table",
        "--annotations",
        tmp_path / "table.csv",
        "--videos",
        mount,
        "--shard_records",
        1,
        *flags,
    )
    assert cli(capfd, *command, "--out", tmp_path / "unbroken")[0] == 0
    once_after(monkeypatch, job, "write_shard", partial(drop, mount))
    status, _, errors = cli(capfd, *command, "--out", tmp_path / "out")
    assert status == 3 and f"could not read {mount}" in errors and not (tmp_path / "out" / "manifest.json").exists()
    finished = identities(tmp_path / "out")
    assert cli(capfd, *command, "--out", tmp_path / "out")[0] == 2  # Still away.
    restore(mount)
    status, output, _ = cli(capfd, *command, "--out", tmp_path / "out")
    assert status == 0 and "Wrote 4 videos" in output and contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert finished and finished.items() <= identities(tmp_path / "out").items()


def test_a_mount_that_drops_while_the_job_is_planned_leaves_nothing_in_the_way(mount, monkeypatch):
    once_after(monkeypatch, MediaFiles, "size_of", partial(drop, mount))
    with pytest.raises(StorageError, match=r"a\.mp4"):
        prepare_videos(mount, "out")
    restore(mount)
    assert prepare_videos(mount, "out").videos == 4


def test_a_mount_that_is_back_at_once_costs_no_video(mount, monkeypatch):
    load = MediaFiles.load

    def load_while_away(files, source):
        drop(mount)
        try:
            return load(files, source)
        finally:
            restore(mount)

    monkeypatch.setattr(MediaFiles, "load", load_while_away)
    with pytest.raises(StorageError, match=r"a\.mp4"):
        prepare_videos(mount, "out")


@pytest.mark.parametrize("call", ["stat", "open"])
@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ENOTCONN])
def test_an_error_of_the_file_system_is_no_missing_video(mount, monkeypatch, call, number):
    original = getattr(Path, call)

    def failing(path, *arguments, **options):
        if path.name == "e.mp4":
            raise OSError(number, os.strerror(number))
        return original(path, *arguments, **options)

    monkeypatch.setattr(Path, call, failing)
    with pytest.raises(StorageError, match=rf"e\.mp4 \({os.strerror(number)}"):
        prepare_videos(mount, "out", encoding=None)


def test_the_advice_for_a_video_that_is_gone_for_good_works(mount, monkeypatch):
    size = (mount / "e.mp4").stat().st_size
    once_after(monkeypatch, job, "write_shard", (mount / "e.mp4").unlink)
    with pytest.raises(StorageError, match=f"any file of {size} bytes"):
        prepare_videos(mount, "out")
    (mount / "e.mp4").write_bytes(bytes(size))
    assert [problem.key for problem in prepare_videos(mount, "out").left_out] == ["b", "c", "e"]


@pytest.mark.parametrize("one_file", [False, True])
def test_features_that_go_away_are_retried(tmp_path, monkeypatch, one_file):
    mount = tmp_path / "mount"
    table = write_features(mount, 6, missing=[1]).rename(tmp_path / "table.csv")
    if one_file:
        np.savez(mount / "all.npz", **{f"v{number}": rows_of(number) for number in range(6)})
    run = partial(prepare_features, table, paths=mount / "all.npz" if one_file else mount, shard_records=2, workers=1)
    expected = run(tmp_path / "unbroken")
    once_after(monkeypatch, job.ShardJob, "_claim", partial(drop, mount))
    with pytest.raises(StorageError, match="the features of v0"):
        run(tmp_path / "out", world_size=2)
    restore(mount)
    assert run(tmp_path / "out") == expected and contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("backbone", ["colours", "verbs"])
@pytest.mark.parametrize("fault", ["dropped", "tar gone", "tar cut"])
def test_extract_stops_when_its_shards_go_away_and_a_rerun_loses_nothing(
    videos, tmp_path, monkeypatch, backbone, fault
):
    monkeypatch.setenv("VIDLANG_OUTAGE_SECONDS", "0")
    monkeypatch.setattr("datamodules.io.storage.RETRY_DELAYS_SECONDS", (), raising=False)
    mount = shutil.copytree(videos, tmp_path / "mount")
    last = mount / "shard-000002.tar"
    faults = {
        "dropped": partial(shutil.rmtree, mount),
        "tar gone": last.unlink,
        "tar cut": partial(os.truncate, last, 1000),
    }
    once_after(monkeypatch, job.ShardJob, "_claim", faults[fault])
    with pytest.raises(VidlangError):
        pipeline.extract(mount, backbone, tmp_path / "out", workers=0)
    shutil.copytree(videos, mount, dirs_exist_ok=True)
    assert pipeline.extract(mount, backbone, tmp_path / "out", workers=0).videos == 24
