import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from datamodules import UserError
from pipeline import load_recipe
from pipeline.recipe_loading import shipped_recipes


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_survives_being_written_out(name, tmp_path):
    model = "vatt" if name == "finetune/audio" else re.sub("^(finetune|dual_encoder)/", "hero/", name).partition("/")[0]
    recipe = load_recipe(name, inherited=load_recipe(f"{model}/paper").to_dict)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.to_dict(), sort_keys=False))
    assert load_recipe(tmp_path / "recipe.yaml") == recipe
    assert all(recipe.plan(stage).groups >= 4 for stage in recipe.stages)


def test_overrides_are_read_as_their_keys_types():
    overrides = {
        "stages.all.learning_rate": "1e-4",
        "stages.joint.objectives.mlm": "0",
        "stages.joint.global_negatives": "[mil_nce]",
        "stages.joint.data.bag_size": "1",
        "model.temperature": "null",
        "trainer.compile": "true",
        "wandb.name": "2024",
    }
    recipe = load_recipe("univl/tiny", overrides)
    assert [stage.learning_rate for stage in recipe.stages.values()] == [1e-4, 1e-4]
    assert list(recipe.stages["joint"].weights) == ["mil_nce", "mfm_nce", "lr", "align"]
    assert recipe.stages["joint"].global_negatives == ["mil_nce"]
    assert (recipe.data_in("encoders").bag_size, recipe.data_in("joint").bag_size) == (2, 1)
    assert (recipe.model.temperature, recipe.trainer.compile, recipe.wandb.name) == (None, True, "2024")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.dropuot", "0", "unknown recipe key model.dropuot; did you mean model.dropout"),
        ("modle.dropout", "0", "unknown recipe key modle; did you mean model"),
        ("stages.third.steps", "1", "unknown stage stages.third"),
        ("stages.joint.objectives.colouring", "1", "unknown objective"),
        ("stages.joint.data.bag", "1", "stages.joint.data.bag"),
        ("stages.joint.global_negatives", "[mlm]", "unknown contrastive objective mlm"),
        ("model.width", "wide", "model.width is 'wide'; it must be int"),
        ("model.width", None, "model.width is None"),
        ("model.width", "66", "multiple of model.heads"),
        ("trainer.steps", "0", "trainer.steps is 0; it must be at least 1"),
        ("stages.joint.learning_rate", ".nan", "learning_rate is nan"),
        ("stages.encoders.objectives.mil_nce", "0", "needs an objective"),
        ("stages.encoders.global_batch_size", "30", "30 does not divide into groups of 8; use 24 or 32"),
        ("data.max_tokens", "49", "--data.max_tokens 48"),
    ],
)
def test_a_mistake_is_named(key, value, message):
    with pytest.raises(UserError, match=message):
        load_recipe("univl/tiny", {key: value})


def test_more_ranks_than_groups_share_them_and_keep_the_batch():
    recipe = load_recipe("univl/tiny")
    alone, shared = recipe.plan("encoders"), recipe.plan("encoders", 2 * recipe.plan("encoders").groups)
    assert (shared.groups, shared.group_size, shared.micro_batches) == (alone.groups, alone.group_size, 1)
    assert shared.team_of(3) == range(2, 4) and shared.groups_of(3, 0) == range(1, 2)


@given(st.integers(1, 500), st.integers(1, 500), st.integers(1, 2000))
def test_stages_share_the_steps_in_proportion(first, second, total):
    overrides = {"stages.encoders.steps": first, "stages.joint.steps": second, "trainer.steps": total}
    steps = load_recipe("univl/tiny", overrides).stage_steps()
    assert sum(steps.values()) == total and len(steps) == min(2, total)
    assert abs(steps["encoders"] - total * first / (first + second)) <= 1


@pytest.mark.parametrize(
    "text",
    [
        "architecture: !!python/object/apply:os.mkdir ['{ran}']",
        "architecture: univl\nmodel: {{width: {{class_path: os.mkdir, init_args: {{path: '{ran}'}}}}}}",
        "architecture: univl\narchitecture: univl",
        "- a list",
    ],
)
def test_a_recipe_file_that_is_not_plain_settings_is_refused_and_runs_nothing(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text.format(ran=tmp_path / "ran"))
    with pytest.raises(UserError):
        load_recipe(tmp_path / "recipe.yaml")
    assert not (tmp_path / "ran").exists()
