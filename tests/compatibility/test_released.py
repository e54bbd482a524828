"""What has been released keeps working: its names, and the files that it stored."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

import datamodules
import launch
import pipeline
from tests.compatibility.make_fixtures import FEATURES, RUN, WITH_CALLBACKS, WITH_TOWERS, records_of, scores_of
from tests.compatibility.surface import PINNED, breaks, surface
from tests.every_model import MODELS
from tests.stock import Fit, logged
from tests.support import curve

VERSIONS = sorted(path.parent for path in Path(__file__).parent.glob("version-*/expected.json"))


def test_every_released_name_flag_and_key_is_still_there_and_every_new_one_is_pinned():
    released = json.loads(PINNED.read_text())
    assert list(breaks(released, surface())) == []
    assert released == surface(), "pin the additions with `python -m tests.compatibility.surface`"


@pytest.mark.parametrize("package", [datamodules, pipeline, launch])
def test_a_moved_import_path_gives_the_very_module_that_took_its_place(package):
    for former, current in package._moved.PATHS.items():
        module = importlib.import_module(f"{package.__name__}.{former}")
        assert module is importlib.import_module(f"{package.__name__}.{current}")
        assert module.__spec__.name == f"{package.__name__}.{current}"


def test_every_released_name_is_still_in_the_module_that_offered_it():
    for module, names in json.loads(PINNED.with_name("homes.json").read_text()).items():
        for name in names:
            package = importlib.import_module(module.partition(".")[0])
            assert getattr(importlib.import_module(module), name) is getattr(package, name)


def test_former_names_keywords_and_keys_mean_what_the_current_ones_do(tmp_path):
    plan = datamodules.BatchPlan(8, 2, groups_per_pass=2)
    assert plan == datamodules.BatchPlan(8, 2, groups_per_micro_batch=2)
    assert (plan.passes, plan.groups_per_pass, plan.groups_of(0, forward_pass=1)) == (2, 2, range(2, 4))

    recipe = pipeline.load_recipe("univl/tiny", {"stages.all.groups_per_pass": 3})
    assert recipe == pipeline.load_recipe("univl/tiny", {"stages.all.groups_per_micro_batch": 3})
    (file := tmp_path / "old.yaml").write_text(json.dumps(recipe.to_dict()).replace("per_micro_batch", "per_pass"))
    assert pipeline.load_recipe(file) == recipe
    overridden = pipeline.load_recipe(file, {"stages.all.groups_per_micro_batch": 1})
    assert {stage.groups_per_pass for stage in overridden.stages.values()} == {1}

    class Released(pipeline.PretrainingModule):
        builder_class, transfer_class = pipeline.Builder, pipeline.Transfer

    assert (Released.collator_class, Released.downstream_class) == (pipeline.Collator, pipeline.Downstream)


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


@pytest.mark.filterwarnings("ignore:.*(overrides the configure_model|training batches|eval mode)")
def test_what_callbacks_and_a_stock_trainer_stored_opens_and_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PINNED.with_name("version-3"), tmp_path / "stored"))
    shutil.copytree(FEATURES, "features")
    expected = json.loads(Path("stopped.json").read_text())
    for model in ("run", "step-4.ckpt"):
        torch.testing.assert_close(scores_of(model), expected["stopped"], rtol=1e-3, atol=1e-5)
    assert pipeline.train("univl/tiny", "features", "run", WITH_CALLBACKS).step == len(expected["losses"]) == 5
    assert [row["loss"] for row in curve("run")] == pytest.approx(expected["losses"], rel=1e-4)
    torch.testing.assert_close(scores_of("run"), expected["finished"], rtol=1e-3, atol=1e-5)

    settings = {key: value for key, value in WITH_CALLBACKS.items() if key != "trainer.callbacks"}
    Fit("features", "logs", [EMAWeightAveraging(decay=0.5)], settings, ckpt_path="step-4.ckpt")()
    assert logged("logs")[5] == pytest.approx(expected["losses"][4], rel=1e-4)


def test_what_a_run_with_towers_and_adapters_stored_opens_and_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PINNED.with_name("version-4"), tmp_path / "stored"))
    shutil.copytree(FEATURES, "features")
    expected = json.loads(Path("stopped.json").read_text())
    torch.testing.assert_close(scores_of("run"), expected["stopped"], rtol=1e-3, atol=1e-5)
    assert pipeline.train("univl/tiny", "features", "run", WITH_TOWERS).finished
    assert [row["loss"] for row in curve("run")] == pytest.approx(expected["losses"], rel=1e-4)
    for model in ("run", "export"):
        torch.testing.assert_close(scores_of(model), expected["finished"], rtol=1e-3, atol=1e-4)
