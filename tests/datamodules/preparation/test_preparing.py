import json
import os
import re
import shutil

import pytest

from datamodules import ShardSet, UserError, check, prepare
from datamodules.formats import FORMATS
from tests.support import cli, curve, lines, train_toy, write_feature_shards


@pytest.fixture
def mixed(synthetic, tmp_path):
    """Two good videos, one missing, one that is not a video, and a caption that starts after its video ends."""
    folder = tmp_path / "sources"
    folder.mkdir()
    for name in ("a.mp4", "b.v2.mp4"):
        shutil.copy(synthetic.parent / "clip0000.mp4", folder / name)
    (folder / "broken.mp4").write_bytes(b"<html>not found</html>")
    rows = ["a.mp4,one,0,2", "a.mp4,late,9,11", "gone.mp4,two,0,1", "broken.mp4,three,0,1", "b.v2.mp4,four,1,8"]
    (folder / "table.csv").write_text("\n".join(["video,caption,start,end", *rows]))
    return folder


@pytest.mark.parametrize("flags", [[], ["--keep_source"]])
def test_missing_and_unreadable_videos_are_counted_and_named(mixed, tmp_path, capfd, flags):
    out = tmp_path / "shards"
    status, output, errors = cli(
        capfd, "prepare", "table", "--annotations", mixed / "table.csv", "--videos", mixed, "--out", out, *flags
    )
    assert status == 0 and "2 videos with 2 captions" in output and "left out 2 videos" in output
    assert "gone: its video is missing" in errors and "broken: " in errors and "starts at 9 s" in errors
    assert sorted((line["what"], line["key"]) for line in lines(out / "left_out.jsonl")) == [
        ("caption", "a"),
        ("video", "broken"),
        ("video", "gone"),
    ]
    assert [stored.record.video_id for stored in ShardSet(out)] == ["a", "b.v2"]
    assert (ShardSet(out)[0].video_file().read() == (mixed / "a.mp4").read_bytes()) == bool(flags)
    report = json.loads(cli(capfd, "check", out, "--json")[1])
    assert (report["videos"], report["captions"], report["bad"]) == (2, 2, [])


def test_shards_are_the_same_bytes_for_any_number_of_workers(synthetic, videos, tmp_path):
    prepare("table", synthetic, synthetic.parent, tmp_path, shard_records=10, workers=2)
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {p.name: p.read_bytes() for p in videos.iterdir()}
    assert ShardSet(tmp_path).counts.tolist() == [10, 10, 4] and ShardSet(tmp_path).video.with_audio == 24


def test_a_shard_ends_at_its_size(mixed, tmp_path):
    assert prepare("table", mixed / "table.csv", mixed, tmp_path / "out", shard_megabytes=0.001, workers=0).shards == 2


def test_columns_name_a_tables_fields(mixed, tmp_path, capfd):
    (mixed / "own.csv").write_text("File,Title Text\na.mp4,hello\n")
    source = "table", "--annotations", mixed / "own.csv", "--videos", mixed, "--out", tmp_path / "out"
    assert cli(capfd, "prepare", *source, "--columns", "video=File", "--columns", "caption=Title Text")[0] == 0
    assert ShardSet(tmp_path / "out")[0].record.captions[0].text == "hello"


def test_the_help_lists_every_format(capfd):
    assert set(FORMATS) <= set(re.findall(r"\w+", cli(capfd, "prepare", "--help")[1]))


def test_existing_shards_are_never_overwritten_and_no_video_is_an_error(synthetic, videos, tmp_path):
    with pytest.raises(UserError, match="already holds shards"):
        prepare("table", synthetic, synthetic.parent, videos)
    (tmp_path / "shard-000000.tar").write_text("another program's")
    with pytest.raises(UserError, match="not written by vidlang"):
        prepare("table", synthetic, synthetic.parent, tmp_path)
    with pytest.raises(UserError, match=r"none of the 24 videos.*missing"):
        prepare("table", synthetic, tmp_path, tmp_path / "out", workers=0)
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_for_a_recipe_serves_it_and_coarser_shards_warn(mixed, tmp_path, capfd):
    source = "table", "--annotations", mixed / "table.csv", "--videos", mixed
    cli(capfd, "prepare", *source, "--out", tmp_path / "served", "--for", "univl/tiny")
    cli(capfd, "prepare", *source, "--out", tmp_path / "coarse", "--short_side", 24, "--fps", 1)
    assert ShardSet(tmp_path / "served").video.fps == 4
    for name, warns in (("served", False), ("coarse", True)):
        status, _, errors = cli(
            capfd, "train", "univl/tiny", "--shards", tmp_path / name, "--out", tmp_path / "run", "--dry_run"
        )
        assert status == 0 and ("coarser than asked for: 24 pixels at 1 fps" in errors) == warns
        assert "fewer than a batch" in errors


def test_check_names_each_bad_key(videos, tmp_path):
    folder = shutil.copytree(videos, tmp_path / "shards")
    shards = ShardSet(folder)
    with open(shards[2].tar.location, "r+b") as tar:  # noqa: PTH123
        tar.seek(shards[2].members["mp4"][0])
        tar.write(bytes(600))
    os.truncate(shards[19].tar.location, shards[19].members["mp4"][0] + 100)
    (folder / "shard-000002.tar").unlink()
    report = check(folder, workers=2)
    reasons = {problem.key: problem.reason for problem in report.bad}
    assert reasons.keys() == {shards[number].key for number in (2, *range(19, 24))} and report.videos == 18
    assert "truncated" in reasons[shards[19].key] and "is missing" in reasons[shards[20].key]


def test_a_set_smaller_than_a_batch_trains_and_one_with_no_good_record_stops(tmp_path):
    train_toy(write_feature_shards(tmp_path / "small", [3], spoil=("v1",)), tmp_path / "run", {"trainer.steps": 2})
    assert [row["records"] for row in curve(tmp_path / "run")] == [10, 20] and curve(tmp_path / "run")[1]["loss"] > 0
    with pytest.raises(UserError, match=r"no usable record.*not finite"):
        train_toy(
            write_feature_shards(tmp_path / "bad", [2], spoil=("v0", "v1")), tmp_path / "other", {"trainer.workers": 1}
        )
