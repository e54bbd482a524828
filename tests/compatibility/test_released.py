"""What has been released keeps working: its names, and the files that it stored."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import datamodules
import pipeline
from tests.compatibility.make_fixtures import RUN, records_of, scores_of
from tests.compatibility.surface import PINNED, breaks, surface
from tests.every_model import MODELS
from tests.support import curve

VERSIONS = sorted(path.parent for path in Path(__file__).parent.glob("version-*/expected.json"))


def test_every_released_name_flag_and_key_is_still_there_and_every_new_one_is_pinned():
    released = json.loads(PINNED.read_text())
    assert list(breaks(released, surface())) == []
    assert released == surface(), "pin the additions with `python -m tests.compatibility.surface`"


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        (["a", "b=", "c=", "*k=", "*new="], False),
        (["a=", "b=", "k="], False),
        (["b=", "a", "*k="], True),
        (["a", "b", "*k="], True),
        (["a", "b="], True),
        (["a", "b=", "*k=", "*new"], True),
        (["a", "*b=", "*k="], True),
    ],
)
def test_the_pin_tells_an_addition_from_a_break(now, is_broken):
    assert any(breaks({"f()": ["a", "b=", "*k="]}, {"f()": now})) == is_broken


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_shards_open_whole(expected):
    report = datamodules.check("features", workers=0)
    assert (report.videos, report.bad) == (6, []) and records_of("videos") == records_of("features") == expected[
        "records"
    ]
    rows = [stored.features("colours").read(0, 1).tolist() for stored in datamodules.ShardSet("features")]
    assert rows == expected["features"]


def test_checkpoints_and_every_models_export_score_as_they_did(expected):
    assert {f"exports/{model}" for model in MODELS} < expected["scores"].keys()
    scores = {model: scores_of(model) for model in expected["scores"]}
    torch.testing.assert_close(scores, expected["scores"], rtol=1e-3, atol=1e-3)


def test_a_stopped_run_continues_as_it_would_have(expected):
    assert pipeline.train("univl/tiny", "features", "run", RUN).finished
    assert [row["loss"] for row in curve("run")] == pytest.approx(expected["losses"], rel=1e-4)
