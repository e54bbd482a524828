"""`univl/tiny` straight from tars of real videos."""

import csv
import json
import math
import shutil

import pytest

from datamodules import ShardSet
from tests.support import cli, curve, lines

pytestmark = pytest.mark.slow


def trains(capfd, shards, run, steps):
    status, _, errors = cli(
        capfd, "train", "univl/tiny", "--shards", shards, "--out", run, "--steps", steps, "--log_every", 1
    )
    assert status == 0, errors
    assert len(curve(run)) == steps and all(math.isfinite(row["loss"]) for row in curve(run))
    assert "loss/lr" in curve(run)[-1] and not lines(run / "skipped.jsonl")


def test_msvd(shared, tmp_path, capfd):
    msvd = shared / "data" / "videos" / "msvd"
    with (tmp_path / "msvd.csv").open("w", newline="") as file:
        clips = json.loads((msvd / "testing_label.json").read_text())
        rows = [(clip["id"].replace(".avi", ".mp4"), caption) for clip in clips for caption in clip["caption"]]
        csv.writer(file).writerows([("video", "caption"), *rows])
    cli(
        capfd,
        "prepare",
        "table",
        "--annotations",
        tmp_path / "msvd.csv",
        "--videos",
        msvd / "clips",
        "--out",
        tmp_path / "shards",
    )
    report = json.loads(cli(capfd, "check", tmp_path / "shards", "--json")[1])
    assert (report["videos"], report["captions"], report["bad"]) == (89, 1493, [])
    trains(capfd, tmp_path / "shards", tmp_path / "run", 4)


def test_a_narrated_video_with_rolling_subtitles(shared, tmp_path, capfd):
    captions = {}
    for kind in ("srt", "vtt"):
        (folder := tmp_path / kind).mkdir()
        for name in ("manifesto.mp4", f"manifesto.{kind}"):
            shutil.copy(shared / "data" / "subtitles" / name, folder)
        cli(
            capfd,
            "prepare",
            "subtitles",
            "--annotations",
            folder,
            "--videos",
            folder,
            "--out",
            folder / "shards",
            "--for",
            "univl/tiny",
        )
        captions[kind] = [(caption.text, caption.start) for caption in ShardSet(folder / "shards")[0].record.captions]
    assert captions["vtt"] == captions["srt"] and len(captions["vtt"]) == 37
    trains(capfd, tmp_path / "vtt" / "shards", tmp_path / "run", 3)


def test_msrvtt_as_distributed(shared, tmp_path, capfd):
    data = shared / "data"
    annotations = data / "annotations" / "msrvtt" / "test_videodatainfo.json"
    arguments = (
        "--annotations",
        annotations,
        "--videos",
        data / "videos" / "msrvtt",
        "--out",
        tmp_path,
        "--split",
        "test",
    )
    assert "5 videos with 100 captions" in cli(capfd, "prepare", "msrvtt", *arguments)[1]
    assert len(lines(tmp_path / "left_out.jsonl")) == 10 and ShardSet(tmp_path).video.with_audio == 4
