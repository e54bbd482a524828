"""The manual keeps up with the product."""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from launch.arguments import build_parser
from launch.cli import split_overrides
from pipeline import load_recipe
from pipeline.config.task import TASKS, TaskConfig
from pipeline.recipe_loading import shipped_recipes
from tests.every_model import MODELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("model", MODELS)
def test_every_recipe_key_is_documented(model):
    recipe = load_recipe(f"{model}/paper")
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("recipes", "objectives", f"models/{model}"))
    sections = [value for value in (*vars(recipe).values(), *recipe.stages.values()) if dataclasses.is_dataclass(value)]
    keys = {field.name for section in sections for field in dataclasses.fields(section)}
    assert len(keys) > 50 and not {key for key in keys if not re.search(rf"[`.]{key}`", text)}


def test_every_task_its_keys_and_its_recipes_are_documented():
    recipes = [name.removeprefix("finetune/") for name in shipped_recipes() if re.search("^finetune|/.*_", name)]
    names = [*TASKS, *recipes, *(field.name for field in dataclasses.fields(TaskConfig))]
    assert not [name for name in names if not re.search(rf"[`/]{name}`", (ROOT / "docs" / "tasks.md").read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_commands_shown_are_ones_that_the_parser_takes():
    blocks = "".join(block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    commands = re.findall(r"^ *vidlang ([^[\n]*)$", blocks.replace("\\\n", " "), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        assert build_parser().parse_args(split_overrides(shlex.split(command, comments=True))[0]).command


def test_the_python_example_runs(synthetic, tmp_path, monkeypatch, capsys):
    shutil.copytree(synthetic.parent, tmp_path / "videos")
    shutil.copy(synthetic, tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL)[1], {})
    assert "R@10" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_the_example_for_ones_own_trainer_runs(features, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("shards", "test-shards"):
        Path(name).symlink_to(features)
    page = (ROOT / "docs" / "lightning.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "R@10" in capsys.readouterr().out.splitlines()[-1]

    command = shlex.split(re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("\\\n", " "))
    from_flags = load_recipe("univl/tiny", split_overrides(command[1:])[1]).trainer
    keys = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["trainer"]
    from_file = load_recipe("univl/tiny", {f"trainer.{key}": value for key, value in keys.items()}).trainer
    assert from_file.callbacks[0] == {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.99}}
    assert (from_flags.logger, from_flags.callbacks[1:]) == (from_file.logger, from_file.callbacks[1:])


def test_torchrun_is_given_its_time_to_stop_in_a_way_that_every_supported_torch_accepts(monkeypatch):
    from torch.distributed.launcher.api import LaunchConfig

    text = (ROOT / "docs" / "launching.md").read_text()
    assert not re.search("--shutdown.timeout", text)  # torch 2.11 lacks the flag.
    monkeypatch.setenv(*re.search(r"(\w+_TIMEOUT)=(\d+)", text).groups())
    assert getattr(LaunchConfig(1, 1, 1), "shutdown_timeout", 300) == 300
