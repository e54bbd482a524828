"""Embedding a collection once, adding to it, and querying it."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from datamodules import ShardSet, UserError
from pipeline import inference
from tests.every_model import ShortRun
from tests.support import cli

QUERY = "a red square moves left"


@pytest.fixture(scope="module")
def run(videos, tmp_path_factory):
    ShortRun("univl", videos, out := tmp_path_factory.mktemp("run"), {"trainer.steps": 2})()
    return out


def assert_same(found, expected):
    assert [one.video for one in found] == [one.video for one in expected]
    assert [one.score for one in found] == pytest.approx([one.score for one in expected], rel=1e-4)


def test_an_index_that_grew_answers_as_the_videos_do_and_needs_them_no_more(run, synthetic, tmp_path, capfd):
    folder, index = shutil.copytree(synthetic.parent, tmp_path / "videos"), tmp_path / "index"
    expected = pipeline.load(run).search(QUERY, folder, top=5)
    (folder / "broken.mp4").write_text("no video")
    assert cli(capfd, "index", run, *sorted(folder.glob("*.mp4"))[-7:], "--out", index)[0] == 0
    status, printed, errors = cli(capfd, "index", run, folder, "--out", index, "--json")
    assert status == 0 and "could not read" in errors
    assert (json.loads(printed)["added"], json.loads(printed)["videos"]) == (17, 24)
    assert json.loads(cli(capfd, "index", run, folder, "--out", index, "--json")[1])["added"] == 0
    shutil.rmtree(folder)
    printed = json.loads(cli(capfd, "search", run, QUERY, index, "--top", 5, "--json")[1])
    assert_same([inference.Found(**row) for row in printed["videos"]], expected)


def test_an_interrupted_command_keeps_its_parts(run, videos, tmp_path, monkeypatch):
    model, shards, add = pipeline.load(run, workers=0), ShardSet(videos), pipeline.SearchIndex.add

    def add_twice(index, *part):
        if len(index) == 10:
            raise KeyboardInterrupt
        add(index, *part)

    monkeypatch.setattr(inference, "PART_VIDEOS", 5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline.SearchIndex, "add", add_twice)
        model.index(shards, tmp_path)
    assert model.index(shards, tmp_path) == 14
    assert_same(model.search(QUERY, pipeline.SearchIndex(tmp_path), top=99), model.search(QUERY, shards, top=99))


def test_other_weights_and_damage_are_refused(run, unbroken, videos, tmp_path):
    pipeline.load(run).index(ShardSet(videos), tmp_path / "index")
    pipeline.export(run, tmp_path / "export")
    assert pipeline.load(tmp_path / "export").search(QUERY, tmp_path / "index")
    with pytest.raises(UserError, match="was made with other weights"):
        pipeline.load(unbroken).search(QUERY, tmp_path / "index")
    with pytest.raises(UserError, match="holds other files"):
        pipeline.load(run).index(ShardSet(videos), tmp_path / "export")
    with pytest.raises(UserError, match="holds only embeddings"):
        pipeline.load(run).search(QUERY, tmp_path / "index", method="pairs")
    next(tmp_path.glob("index/part-*/codes.npy")).write_bytes(b"cut")
    with pytest.raises(UserError, match=r"part-\w+ is damaged"):
        pipeline.load(run).search(QUERY, tmp_path / "index")


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.integers(1, 20), st.integers(8, 70))
def test_it_finds_the_exact_best_however_the_parts_differ(tmp_path_factory, sizes, top, width):
    rng, index = np.random.default_rng(sizes), pipeline.SearchIndex.for_weights(tmp_path_factory.mktemp("index"), "w")
    parts = [rng.normal(rng.normal(size=width), rng.uniform(0.1, 3), (size, width)) for size in sizes]
    for first, part in zip(np.cumsum([0, *sizes]), parts, strict=False):
        index.add([f"影片{first + number}" for number in range(len(part))], part)
    query = rng.normal(size=width)
    best = np.argsort(-np.concatenate(parts) @ query)[:top]
    assert [one.video for one in index.nearest(query, top)] == [f"影片{number}" for number in best]
