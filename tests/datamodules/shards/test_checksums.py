"""No damaged byte of a member passes `check` or reaches a model."""

import json
import shutil
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from benchmarks.loopback import serving
from datamodules import BadSample, Caption, Record, ShardSet, check
from datamodules.shards.format import checksums
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, encode_texts, write_shard
from tests.datamodules.samples import sampled_from
from tests.support import lines, train_toy, write_feature_shards

STORED = Path(__file__).parents[2] / "compatibility" / "version-2" / "shards"
STREAMS = {"toy": Extractor("toy", "synthetic", 300), "verbs": Extractor("verbs", "synthetic", 0, kind="actions")}
SECONDS = {"short": 3, "long": 120, "a-key-of-over-a-hundred-letters" * 4: 110}


def rows_of(key, seed=0):
    return ((np.arange(SECONDS[key] * 300) * 7 + seed) % 2039).reshape(-1, 300).astype(np.float16)


def write_videos(folder, seed=0):
    """The last two have tables. `write_videos(STORED)` made the stored ones."""
    folder.mkdir(parents=True, exist_ok=True)
    caption = Caption("stir", 0, 2)
    members = [
        {"toy.npy": encode_features(rows_of(key, seed)), "verbs.json": encode_texts([caption], 2)} for key in SECONDS
    ]
    records = [Record(key, (caption,), duration=seconds) for key, seconds in SECONDS.items()]
    Manifest([write_shard(folder / "shard-000000.tar", zip(records, members, strict=True))], None, STREAMS).write(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("checked"))


@contextmanager
def altered(stored, offset, change=lambda old: bytes([old[0] ^ 1]), size=1):
    with Path(stored.tar.location).open("r+b", buffering=0) as tar:
        tar.seek(offset)
        old = tar.read(size)
        tar.seek(offset)
        tar.write(change(old))
        try:
            yield
        finally:
            tar.seek(offset)
            tar.write(old)


@given(record=st.integers(0, 2), member=st.sampled_from(["json", "toy.npy", "verbs.json"]), share=st.floats(0, 1))
def test_check_names_the_record_of_any_altered_bit(folder, record, member, share):
    stored = ShardSet(folder)[record]
    offset, size = stored.members[member]
    with altered(stored, offset + round(share * (size - 1))):
        (problem,) = check(folder, workers=0).bad
    assert (problem.key, problem.reason) == (stored.key, str(checksums._damaged(member)))


@settings(max_examples=150)
@given(record=st.integers(0, 2), shares=st.tuples(*[st.floats(0, 1)] * 3))
def test_a_read_gives_the_rows_that_were_written_or_refuses_and_damage_costs_only_its_block(folder, record, shares):
    stored = ShardSet(folder)[record]
    (offset, size), rows = stored.members["toy.npy"], rows_of(stored.key)
    first, last = sorted(round(share * (len(rows) - 1)) for share in shares[:2])
    damage = round(shares[2] * (size - 1))
    with altered(stored, offset + damage):
        try:
            assert np.array_equal(stored.features("toy").read(first, last + 1), rows[first : last + 1])
        except BadSample:
            reach = checksums.BLOCK_BYTES
            assert not record or damage < 128 or first * 600 - reach < damage - 128 < (last + 1) * 600 + reach


def test_a_damaged_table_and_another_tar_of_the_same_layout_are_found(folder, tmp_path):
    stored = ShardSet(folder)[1]
    with altered(stored, stored.members["toy.npy"][0] - 1000):
        assert [problem.key for problem in check(folder, workers=0).bad] == ["long"]
    shutil.copy(folder / "shard-000000.index.json", write_videos(tmp_path, seed=1))
    assert [problem.key for problem in check(tmp_path, workers=0).bad] == list(SECONDS)


@pytest.mark.parametrize("is_piped", [False, True])
def test_so_it_is_from_a_url_and_a_pipe(folder, is_piped):
    stored = ShardSet(folder)[1]
    with altered(stored, sum(stored.members["toy.npy"]) - 1), serving(folder) as server:
        location = f"pipe:cat {folder}/shard-000000.tar" if is_piped else server.url
        assert [problem.key for problem in check(location, workers=0).bad] == ["long"]


def test_training_names_and_replaces_a_record_with_zeroed_features(tmp_path):
    stored = ShardSet(folder := write_feature_shards(tmp_path / "shards", [20]))[7]
    with altered(stored, stored.members["toy.npy"][0] + 140, lambda old: bytes(len(old)), 30):
        train_toy(folder, tmp_path / "run", {"trainer.steps": 4})
    skips = {(skip["key"], skip["reason"]) for skip in lines(tmp_path / "run" / "skipped.jsonl")}
    assert skips == {("v7", "its .toy.npy member is damaged: it does not match its checksum")}


def test_videos_and_what_extract_writes_have_checksums(videos, tmp_path):
    source = shutil.copytree(videos, tmp_path / "videos")
    pipeline.extract(source / "shard-000002.tar", "colours", tmp_path / "features", workers=0)
    for location, member in ((source / "shard-000002.tar", "mp4"), (tmp_path / "features", "colours.npy")):
        stored = ShardSet(location)[1]
        with altered(stored, sum(stored.members[member]) - 2):
            assert [(bad.key, "checksum" in bad.reason) for bad in check(location, workers=0).bad] == [
                (stored.key, True)
            ]
            if member == "mp4":
                assert {skip.key for _, _, skips in sampled_from(location, 1, 4) for skip in skips} == {stored.key}


def test_other_programs_see_only_the_members(folder):
    tar = str(folder / "shard-000000.tar")
    samples = list(webdataset.WebDataset([tar], shardshuffle=False))
    assert [sample["toy.npy"] for sample in samples] == [encode_features(rows_of(key)) for key in SECONDS]
    listing = subprocess.run(["tar", "-tf", tar], capture_output=True, text=True, check=True)
    assert (len(listing.stdout.split()), listing.stderr) == (9, "")


def test_checksums_change_neither_the_fingerprint_nor_the_samples(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "AVAILABLE", False)
        without = write_videos(tmp_path)
        assert sampled_from(folder, 2) == sampled_from(without, 2)
    assert json.loads((without / "shard-000000.index.json").read_text())["version"] == 1
    assert ShardSet(without).fingerprint == ShardSet(folder).fingerprint
    assert sampled_from(folder, 2) == sampled_from(without, 2)


def test_the_stored_shards_of_version_2_open_whole_and_show_damage(tmp_path):
    shards = ShardSet(folder := shutil.copytree(STORED, tmp_path / "shards"))
    assert check(folder, workers=0).bad == [] and [stored.key for stored in shards] == list(SECONDS)
    assert all(np.array_equal(s.features("toy").read(0, SECONDS[s.key]), rows_of(s.key)) for s in shards)
    with tarfile.open(shards[1].tar.location) as tar:
        assert len(tar.getmember("long.toy.npy").pax_headers["comment"]) == 6 * 16
    with altered(shards[1], sum(shards[1].members["toy.npy"]) - 1):
        assert [problem.key for problem in check(folder, workers=0).bad] == ["long"]
