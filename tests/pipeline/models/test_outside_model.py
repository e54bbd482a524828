"""The guide's example, installed as a package of its own and named in a recipe."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from datamodules import UserError
from tests.downstream import CORE_TASKS, FineTune, score, write_coded
from tests.every_model import ShortRun
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, launch
from tests.support import assert_close_curves

EXAMPLE = Path(__file__).parents[3] / "examples" / "two_towers"
RECIPE = str(EXAMPLE / "recipe.yaml")


@pytest.mark.slow
@pytest.mark.usefixtures("without_java")
def test_the_example_trains_alike_under_all_three_strategies(features, tmp_path, monkeypatch):
    assert len((EXAMPLE / "two_towers.py").read_text().splitlines()) < 150
    with pytest.raises(UserError, match="install the package that offers it"):
        pipeline.load_recipe(RECIPE)
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-index", "--target"]
    subprocess.run([*pip, site, source], check=True)
    monkeypatch.syspath_prepend(site)

    ShortRun(RECIPE, features, tmp_path / "one", NO_DROPOUT)()
    cases = [
        ShortRun(RECIPE, features, tmp_path / name, NO_DROPOUT | STRATEGIES[name] | ACCUMULATE)
        for name in ("ddp", "fsdp", "zero3")
    ]
    launch(2, *cases)
    for case in cases:
        assert_close_curves(case.out, tmp_path / "one")
    assert pipeline.evaluate_retrieval(tmp_path / "zero3", features, workers=0).clips > 60
    stories = write_coded(tmp_path / "stories", 6, seed=0)
    init = ShortRun(RECIPE, stories, tmp_path / "init")
    init()
    for task in CORE_TASKS:
        assert score(task, FineTune(task, init.out, stories, tmp_path / task)(), stories).queries >= 6


def test_a_recipe_cannot_name_code_to_run(tmp_path):
    (tmp_path / "payload.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name in ("os:system", str(tmp_path / "payload.py"), "pipeline.models.univl.architecture.UniVLArchitecture"):
        with pytest.raises(UserError, match="is unknown"):
            pipeline.load_recipe("univl/tiny", {"architecture": name})
    assert not (tmp_path / "ran").exists()
