"""Each tiny recipe learns on the demo's clips, and each small one trains with its public weights."""

import math

import pytest

import pipeline
from tests.every_model import MODELS, SHORT, learned, with_streams
from tests.support import curve

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800), pytest.mark.parametrize("model", MODELS)]


def test_the_tiny_recipe_learns(model, demo_folder):
    result, held_out, untrained = learned(model, demo_folder)
    trained = held_out.saved.build()
    if trained.memory is not None:  # Empty queues hold no negatives, and would make the untrained losses zero.
        for name, tensor in untrained.memory.named_buffers():
            tensor.copy_(trained.memory.get_buffer(name))
    before, after = held_out.mean_losses(untrained), held_out.mean_losses(trained)
    print(model, result.scores, {name: (round(before[name], 3), round(after[name], 3)) for name in before})
    assert result.scores["R@1"] >= 5 * result.chance["R@1"] and result.scores["R@10"] >= 4 * result.chance["R@10"]
    assert [name for name in before if not after[name] < 0.9 * before[name]] == []


def test_the_small_recipe_takes_steps(model, narrated, tmp_path):
    shards = with_streams(narrated, tmp_path, "colour_regions", "verbs", "detections")
    pipeline.train(f"{model}/small", shards, tmp_path / "run", SHORT | {"trainer.steps": 2, "checkpoint.keep_last": 1})
    assert [math.isfinite(row["gradient_norm"]) for row in curve(tmp_path / "run")] == [True, True]
