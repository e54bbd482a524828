import numpy as np
import pytest
import torch

import pipeline
from launch.subcommands.demo_clips import draw, shuffled_scenes
from pipeline.backbones import build_backbone
from pipeline.training.starting import fetch
from tests.ranks import NO_DROPOUT, STRATEGIES, Case, launch
from tests.support import assert_close_curves, curve, train_toy

COLOURS = NO_DROPOUT | {"video.backbone": "colours", "video.train_backbone": False, "trainer.steps": 2}


def test_the_nearest_mean_tells_colour_ground_and_direction():
    scenes, rng = shuffled_scenes(1)[:160], np.random.default_rng(0)
    features = build_backbone("colours")(torch.from_numpy(np.stack([draw(scene, rng)[[10, 14]] for scene in scenes])))
    assert features.shape == (160, 76) and features.abs().max() < 4 and features.std() > 0.3
    for aspect in ("colour", "ground", "direction"):
        labels = torch.from_numpy(np.unique([getattr(scene, aspect) for scene in scenes], return_inverse=True)[1])
        means = torch.stack([features[:80][labels[:80] == label].mean(0) for label in labels.unique()])
        assert (torch.cdist(features[80:], means).argmin(1) == labels[80:]).float().mean() > 0.9


@pytest.mark.parametrize(("window", "size"), [(1, 1), (2, 32), (5, 50)])
def test_blank_and_noisy_frames_give_the_same_finite_features_alone_and_under_autocast(window, size):
    backbone = build_backbone("colours", size=size, window=window)
    frames = torch.randint(256, (3, window, size, size, 3), dtype=torch.uint8)
    frames[0] = 0
    with torch.autocast("cpu", torch.bfloat16):
        together = backbone(frames)
    torch.testing.assert_close(together, torch.cat([backbone(row[None]) for row in frames]), rtol=0, atol=1e-4)


def test_it_needs_no_download_and_no_training_and_is_the_same_stored_or_on_the_fly(videos, tmp_path):
    assert fetch(pipeline.load_recipe("univl/tiny", {"video.backbone": "colours"})) == []
    pipeline.extract(videos, "colours", tmp_path / "features", workers=0)
    train_toy(tmp_path / "features", tmp_path / "stored", COLOURS)
    train_toy(videos, tmp_path / "live", COLOURS | {"video.train_backbone": True})
    losses = [[row["loss"] for row in curve(tmp_path / run)] for run in ("stored", "live")]
    assert losses[0] == pytest.approx(losses[1], abs=5e-3)
    for run, shards in (("stored", videos), ("live", tmp_path / "features")):
        assert pipeline.evaluate_retrieval(tmp_path / run, shards, workers=0).clips == 24
    assert pipeline.export(tmp_path / "live", tmp_path / "export").spec.extractor.weights == "none"


@pytest.mark.acceptance
def test_sharded_ranks_run_it_alone_or_beside_a_backbone_that_learns(videos, tmp_path):
    backbones = {"alone": COLOURS, "beside": COLOURS | {"video.backbone": "tiny+colours", "video.train_backbone": True}}
    cases = {
        (name, strategy): Case(videos, tmp_path / f"{name}-{strategy}", settings | STRATEGIES[strategy])
        for name, settings in backbones.items()
        for strategy in ("fsdp", "zero3")
    }
    launch(2, *cases.values())
    for name, settings in backbones.items():
        train_toy(videos, tmp_path / name, settings)
    for (name, _), case in cases.items():
        assert_close_curves(case.out, tmp_path / name, 1e-3)
