"""The moving average of the weights that the optimiser keeps."""

import pytest
import torch

import pipeline
from tests.downstream import score
from tests.ranks import NO_DROPOUT, STRATEGIES, Case, launch
from tests.support import assert_identical_runs, lines, saved_tensors, train_toy

PLAIN = NO_DROPOUT | {"stages.joint.steps": 0, "trainer.steps": 5, "checkpoint.every": 1, "checkpoint.keep_last": 5}
AVERAGING = PLAIN | {"optimizer.average_decay": 0.7, "stages.all.learning_rate": 0.03}


def validated(run):
    return lines(run / "metrics.jsonl")[-1]["val/MedR"], lines(run / "metrics.jsonl")[-1]["val/R@10"]


def test_the_model_and_its_validation_are_the_average_while_training_goes_on_unchanged(features, tmp_path):
    train_toy(features, tmp_path / "averaged", AVERAGING, val_shards=features)
    train_toy(features, tmp_path / "plain", AVERAGING | {"optimizer.average_decay": 0}, val_shards=features)
    assert_identical_runs(tmp_path / "averaged", tmp_path / "plain")
    name = "video_encoder.projection.weight"
    steps = [saved_tensors(tmp_path / "plain", step)[f"weights/{name}"] for step in range(1, 6)]
    expected = 0.7 * (0.7 * sum(steps[:3]) / 3 + 0.3 * steps[3]) + 0.3 * steps[4]
    torch.testing.assert_close(pipeline.load(tmp_path / "averaged").weights[name], expected)
    scores = score("retrieval", tmp_path / "averaged", features).scores
    assert (scores["MedR"], scores["R@10"]) == validated(tmp_path / "averaged") != validated(tmp_path / "plain")


@pytest.mark.acceptance
def test_sharded_runs_validate_the_average_too(features, tmp_path):
    names, options = ("fsdp", "zero2", "zero3"), {"val_shards": features}
    launch(2, *(Case(features, tmp_path / name, AVERAGING | STRATEGIES[name], options=options) for name in names))
    for name in names:
        scores = score("retrieval", tmp_path / name, features).scores
        assert (scores["MedR"], scores["R@10"]) == validated(tmp_path / name)
        assert not torch.equal(
            pipeline.load(tmp_path / name).weights["video_encoder.projection.weight"],
            saved_tensors(tmp_path / name)["weights/video_encoder.projection.weight"],
        )
