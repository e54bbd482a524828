import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Caption, Record, ShardSet, check
from datamodules.core.record import Question
from datamodules.preparation.tally import Tally
from datamodules.shards.format.manifest import Manifest
from datamodules.shards.format.writer import write_shard
from tests.support import cli, write_feature_shards


def write_records(folder, records):
    folder.mkdir(exist_ok=True)
    Manifest([write_shard(folder / "shard-000000.tar", [(record, {}) for record in records])]).write(folder)
    return folder


def spread_of(values):
    quantiles = np.quantile(values, [0, 0.5, 0.95, 1], method="inverted_cdf")
    return pytest.approx(dict(zip(("min", "median", "p95", "max"), quantiles, strict=True)), rel=5e-4, abs=1e-9)


@given(st.lists(st.floats(0, 1e5) | st.integers(0, 10**5), min_size=1))
def test_a_tally_gives_numpys_quantiles(values):
    tally = Tally()
    for value in values:
        tally.add(value)
    assert vars(tally.spread()) == spread_of(values)


def test_a_tally_does_not_grow_with_the_number_of_values():
    tally = Tally()
    for value in np.random.default_rng(0).uniform(100, 999, 30_000).tolist():
        tally.add(value)
    assert len(tally._counts) <= 9000


def test_the_report_measures_videos_and_captions(features, capfd):
    records = [stored.record for stored in ShardSet(features)]
    captions = [caption for record in records for caption in record.captions]
    report = json.loads(cli(capfd, "check", features, "--json", "--workers", 2)[1])
    assert (report["videos"], report["captions"], report["bad"], report["items"]) == (60, len(captions), [], {})
    assert report["seconds"] == pytest.approx(sum(record.duration for record in records))
    assert report["spreads"] == {
        "video_seconds": spread_of([record.duration for record in records]),
        "captions_a_video": spread_of([len(record.captions) for record in records]),
        "caption_seconds": spread_of([caption.end - caption.start for caption in captions]),
        "caption_words": spread_of([len(caption.text.split()) for caption in captions]),
    }
    row = next(line for line in cli(capfd, "check", features)[1].splitlines() if line.startswith("caption words"))
    assert [int(cell) for cell in row.split()[2:]] == list(report["spreads"]["caption_words"].values())


def test_each_impossible_record_has_its_own_reason(tmp_path):
    bad = {
        "lasts from 3 s to 1 s": Record("reversed", (Caption("a", 3, 1),), duration=5),
        "lasts from nan s": Record("nan", (Caption("a", float("nan"), 1),), duration=5),
        "wrong type": Record("number", (Caption(7),), duration=5),
        "lasts 0.0 s": Record("empty", (Caption("a"),)),
        "over the limit": Record("long", (Caption("a"),), duration=1e6),
    }
    good = Record("视频" * 40, questions=(Question("why?"),), duration=2)
    report = check(write_records(tmp_path, [*bad.values(), good]), workers=0)
    for problem, (reason, record) in zip(report.bad, bad.items(), strict=True):
        assert problem.key == record.video_id and reason in problem.reason
    assert (report.videos, report.captions, report.items) == (1, 0, {"questions": 1})


@given(share=st.floats(0, 1, exclude_max=True))
def test_a_tar_cut_anywhere_is_named_and_keeps_the_records_before_the_cut(tmp_path_factory, share):
    folder = write_feature_shards(tmp_path_factory.mktemp("cut"), [3])
    tar = folder / "shard-000000.tar"
    os.truncate(tar, size := int(share * tar.stat().st_size))
    lost = [stored.key for stored in ShardSet(folder) if sum(stored.members["toy.npy"]) > size]
    report = check(folder, workers=0)
    assert [problem.key for problem in report.bad] == (lost or [tar.name]) and report.videos == 3 - len(lost)
    assert all(f"has {size} bytes" in problem.reason for problem in report.bad)


def test_a_tar_that_was_replaced_under_its_index_is_not_misread(tmp_path):
    for name, ids in (("ours", "abc"), ("other", "bac")):
        write_records(tmp_path / name, [Record(key, (Caption(key),), duration=1) for key in ids])
    shutil.copy(tmp_path / "other" / "shard-000000.tar", tmp_path / "ours")
    report = check(tmp_path / "ours", workers=0)
    assert [problem.key for problem in report.bad] == ["a", "b"] and report.videos == 1
    assert "index is stale" in report.bad[0].reason and "it has b.json" in report.bad[0].reason


def test_a_stale_missing_or_damaged_index_names_its_shard(features, tmp_path):
    folder = shutil.copytree(features, tmp_path / "copy")
    indexes = sorted(folder.glob("*.index.json"))
    shutil.copy(indexes[6], indexes[0])
    indexes[1].unlink()
    os.truncate(indexes[2], 50)
    indexes[3].write_text(json.dumps(json.loads(indexes[3].read_text()) | {"records": {}}))
    report = check(folder, workers=0)
    reasons = ("does not belong", "is missing", "is damaged", "does not list its 1 records")
    for number, (problem, reason) in enumerate(zip(report.bad, reasons, strict=True)):
        assert problem.key == f"shard-{number:06d}.tar" and reason in problem.reason
    assert report.videos == 35


@pytest.mark.parametrize(
    ("gone", "rate", "status", "bad_rate"),
    [
        ("nothing", 0, 0, 0),
        ("shard-000000.tar", 0, 3, 0.05),
        ("shard-000000.tar", 0.04, 3, 0.05),
        ("shard-000000.tar", 0.05, 0, 0.05),
        ("shard-000005.index.json", 0.05, 3, 0.1),
        ("*.tar", 1, 3, 1),
    ],
)
def test_the_status_says_whether_too_many_records_are_bad(features, tmp_path, capfd, gone, rate, status, bad_rate):
    for path in shutil.copytree(features, tmp_path / "shards").glob(gone):
        path.unlink()
    command = "check", tmp_path / "shards", "--workers", 0, *["--max_bad_rate", rate] * bool(rate)
    assert cli(capfd, *command)[0] == status
    ended, output, errors = cli(capfd, *command, "--json")
    assert (ended, json.loads(output)["bad_rate"], "records are bad" in errors) == (status, bad_rate, bool(status))
