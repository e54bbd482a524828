"""Learning rates that fall from layer to layer, and the command that lists them."""

import json

import pytest

from tests.every_model import forget_steps_after
from tests.ranks import NO_DROPOUT, STRATEGIES, Case, launch
from tests.support import assert_close_curves, assert_identical_runs, cli, curve, toy_arguments, train_toy

DECAYING = NO_DROPOUT | {"model.text_layers": 2, "stages.all.layer_decay": 0.5, "trainer.steps": 6}


def test_each_layer_has_half_the_rate_of_the_one_above_and_embeddings_the_least(features, tmp_path, capfd):
    scaled = {"stages.all.learning_rate": 8, "stages.all.learning_rate_scales": {"text_encoder": 2}}
    recipe, shards, location, _, _, *keys = toy_arguments(features, tmp_path, DECAYING | scaled)
    status, printed, _ = cli(capfd, "parameters", recipe, shards, location, *keys, "--depth", 4, "--json")
    parts = {part["name"]: part for part in json.loads(printed)["parts"]}
    names = ["encoder.layers.1", "encoder.layers.0", "words", "placement"]
    assert status == 0 and [parts[f"text_encoder.{n}"]["learning_rates"]["joint"] for n in names] == [
        [16],
        [8],
        [4],
        [4],
    ]
    assert parts["frame_head"]["learning_rates"] == {"encoders": [0], "joint": [8]}
    inner = [part["parameters"] for name, part in parts.items() if name.rpartition(".")[0] == "text_encoder"]
    assert parts["text_encoder"]["parameters"] == sum(inner)
    assert "4 to 16" in cli(capfd, "parameters", recipe, shards, location, *keys)[1]


@pytest.mark.slow
def test_every_strategy_takes_the_same_steps_and_resumes_exactly(features, tmp_path):
    settings, names = DECAYING | {"checkpoint.every": 2, "checkpoint.keep_last": 9}, ("ddp", "fsdp", "zero3")
    train_toy(features, tmp_path / "plain", settings | {"stages.all.layer_decay": 1})
    for run in ("one", "resumed"):
        train_toy(features, tmp_path / run, settings)
    forget_steps_after(tmp_path / "resumed", 2)
    train_toy(features, tmp_path / "resumed", settings)
    assert_identical_runs(tmp_path / "resumed", tmp_path / "one")
    assert curve(tmp_path / "one")[-1]["loss"] != pytest.approx(curve(tmp_path / "plain")[-1]["loss"], abs=1e-3)
    launch(2, *(Case(features, tmp_path / name, settings | STRATEGIES[name]) for name in names))
    for name in names:
        assert_close_curves(tmp_path / name, tmp_path / "one")
