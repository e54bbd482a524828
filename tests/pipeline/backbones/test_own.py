"""A user's own extractor."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pipeline
from datamodules import ShardSet, UserError
from datamodules.batches.clip_readers import FrameReader, RowGrid
from datamodules.shards.format.manifest import Extractor
from pipeline.backbones import build_backbone
from tests.datamodules.sources import contents
from tests.support import cli, train_toy


class MeanColours(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(1 / 255))

    def forward(self, frames):
        return frames.float().mean((2, 3)).flatten(1) * self.scale


OWN = pipeline.OwnBackbone("mean_colours", MeanColours, weights="v1", size=16, window=2)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("from tests.pipeline.backbones.test_own import OWN, MeanColours\n")
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vidlang.backbones]\nmean_colours = mine:OWN\nwrong = mine:MeanColours\n")
    monkeypatch.syspath_prepend(tmp_path)


def test_it_is_run_on_each_rows_frames_whether_passed_or_installed(videos, tmp_path, installed, capfd):
    source = videos / "shard-000002.tar"
    pipeline.extract(source, OWN, tmp_path / "passed", rate=2.0, workers=0)
    shards = ShardSet(tmp_path / "passed")
    assert shards.streams == {"mean_colours": Extractor("mean_colours", "v1", 6, 2, 16, 2)}
    frames = FrameReader(RowGrid(2, 9), 16, 2).read_rows(shards[0], np.arange(6))
    expected = frames.mean((2, 3)).reshape(6, 6) / 255
    np.testing.assert_allclose(shards[0].features("mean_colours").read(0, 6), expected, atol=1e-3)

    assert cli(capfd, "extract", source, "--backbone", "mean_colours", "--rate", 2, "--out", tmp_path / "named")[0] == 0
    assert contents(tmp_path / "named") == contents(tmp_path / "passed")
    train_toy(tmp_path / "named", tmp_path / "run", {"trainer.steps": 2})
    from_video, from_features = (
        pipeline.evaluate_retrieval(tmp_path / "run", each, workers=0) for each in (source, tmp_path / "named")
    )
    assert from_video.clips == from_features.clips == 4


def test_an_installed_one_takes_a_weights_file_and_joins_others(installed, tmp_path):
    torch.save({"scale": torch.tensor(2.0)}, tmp_path / "scale.pth")
    backbone = build_backbone("mean_colours+colours", f"{tmp_path / 'scale.pth'}+published")
    features = backbone(torch.full((1, 2, 32, 32, 3), 5, dtype=torch.uint8))
    assert features.shape == (1, 82) and features[0, :6].tolist() == [10] * 6
    assert backbone.extractor.parts[0].weights.startswith("sha256:")


def test_mistakes_are_named_and_an_import_path_is_never_followed(videos, tmp_path, installed):
    for backbone, options, named in (
        (replace(OWN, build=torch.nn.Identity), {}, r"the shape \(1, 2, 16, 16, 3\)"),
        (OWN, {"weights": "random"}, "loads its own weights"),
        ("wrong", {}, "must name a pipeline.OwnBackbone"),
        ("mine:OWN", {}, "not a backbone that vidlang can run.*mean_colours"),
    ):
        with pytest.raises(UserError, match=named):
            pipeline.extract(videos, backbone, tmp_path / "out", **options)
