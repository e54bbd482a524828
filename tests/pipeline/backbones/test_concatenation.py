import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
import torchvision

import pipeline
from datamodules import ShardSet, UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.backbones import build_backbone, rebuild_backbone
from pipeline.models.common.video_input import open_reader
from tests.ranks import NO_DROPOUT
from tests.support import curve, train_toy


def test_a_2d_network_sees_the_middle_frame_and_a_3d_one_all_of_them_at_its_own_size(tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "2d.pth")
    both = build_backbone("torchvision/resnet18+r3d_18", f"{tmp_path / '2d.pth'}+random", size=128, window=3)
    flat, deep = both.network.parts
    assert [(part.size, part.window) for part in both.extractor.parts] == [(128, 1), (112, 3)]
    assert (
        both.extractor.weights
        == build_backbone("torchvision/resnet18", str(tmp_path / "2d.pth"), size=32).extractor.weights + "+random"
    )
    assert (both.extractor.width, both.flops_per_row) == (1024, flat.flops_per_row + deep.flops_per_row)

    frames = torch.randint(256, (1, 3, 128, 128, 3), dtype=torch.uint8)
    smaller = torchvision.transforms.functional.resize(frames[0].permute(0, 3, 1, 2), [112]).permute(0, 2, 3, 1)
    with torch.no_grad():
        expected = torch.cat([flat(frames[:, 1:2]), deep(smaller[None])], 1)
        torch.testing.assert_close(both(frames), expected, rtol=1e-2, atol=1e-3)


def test_it_is_rebuilt_from_its_stored_extractor():
    built = build_backbone("tiny+colours", "random", size=16, window=3)
    extractor = Extractor(**json.loads(json.dumps(asdict(built.extractor))))
    rebuilt = rebuild_backbone(extractor, load_weights=False)
    rebuilt.load_state_dict(built.state_dict())
    frames = torch.randint(256, (2, 3, 16, 16, 3), dtype=torch.uint8)
    assert rebuilt.extractor == built.extractor and torch.equal(rebuilt(frames), built(frames))
    with pytest.raises(UserError, match="cannot be downloaded"):
        rebuild_backbone(extractor, load_weights=True)


def test_two_stored_streams_are_read_side_by_side_and_stand_for_their_concatenation(videos, tmp_path):
    options = {"weights": "random", "workers": 0}
    pipeline.extract(videos, "tiny+colours", tmp_path / "whole", **options)
    pipeline.extract(videos, "tiny", tmp_path / "first", stream="a", **options)
    pipeline.extract(tmp_path / "first", "colours", tmp_path / "both", stream="b", rate=3, workers=0)
    settings = NO_DROPOUT | {"trainer.steps": 2, "video.train_backbone": False}
    train_toy(tmp_path / "both", tmp_path / "run", settings | {"video.features": "a+b"})
    train_toy(tmp_path / "both", tmp_path / "auto", settings | {"video.backbone": "tiny+colours"})
    assert curve(tmp_path / "run") == curve(tmp_path / "auto")

    spec, both = pipeline.export(tmp_path / "run", tmp_path / "export").spec, ShardSet(tmp_path / "both")
    (read,) = open_reader(spec, both).read(both[5], [(1.0, 3.0)], None)
    a, b = both[5].features("a").read(0, 3), both[5].features("b").read(0, 9)
    np.testing.assert_array_equal(read, np.hstack([a[1:], b[[4, 7]]]))
    np.testing.assert_allclose(
        ShardSet(tmp_path / "whole")[5].features("tiny_colours").read(0, 3)[:, :64], a, atol=4e-3
    )
    for shards in ("both", "whole"):
        assert pipeline.evaluate_retrieval(tmp_path / "run", tmp_path / shards, workers=0).clips == 24
    with pytest.raises(UserError, match=r"--backbone tiny\+colours"):
        pipeline.evaluate_retrieval(tmp_path / "run", tmp_path / "first", workers=0)
    with pytest.raises(UserError, match=r"no feature stream s3d .*--backbone s3d "):
        train_toy(tmp_path / "both", tmp_path / "refused", {"video.features": "a+s3d"})


@pytest.mark.parametrize(
    ("backbone", "weights", "message"),
    [
        ("resnet152+s3d", "s3d.pth", "does not pair up"),
        ("resnet152+", None, "does not pair up"),
        ("resnet152+s3d", "published+absent.pth", "no weights file absent.pth"),
        ("resnet152+slowfast", None, "slowfast is not a backbone"),
        ("colours+tiny", "random+published", "no published weights"),
        ("colours", __file__, "has no weights"),
    ],
)
def test_every_part_is_checked_before_any_is_downloaded(videos, tmp_path, backbone, weights, message):
    with pytest.raises(UserError, match=message):
        pipeline.extract(videos, backbone, tmp_path / "out", weights=weights)
