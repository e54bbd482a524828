"""The HowTo100M S3D against its authors' code."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from pipeline.backbones import build_backbone
from tests.released import write_s3d

STAGES = ("conv1", "maxpool_2a", "gating", "mixed_3c", "maxpool_4a", "mixed_4f")


@pytest.fixture(scope="module")
def file(shared, tmp_path_factory):
    return write_s3d(shared, tmp_path_factory.mktemp("s3d") / "s3d_howto100m.pth")


def matches(ours, theirs):
    """To 1e-4 of the tensor's largest value."""
    scale = theirs.abs().max()
    torch.testing.assert_close(ours / scale, theirs / scale, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "name", "output"),
    [("univl", "s3d_howto100m", "mixed_5c"), ("vlm", "s3d_howto100m_vlm", "video_embedding")],
)
def test_states_and_features_match_the_authors_code(shared, file, model, name, output):
    case = load_file(shared / "reference/s3d_howto100m/case.safetensors")
    frames = case[f"in.{model}"].repeat_interleave(32, 3).repeat_interleave(32, 4).permute(0, 2, 3, 4, 1)
    backbone, found = build_backbone(name, str(file)), {}
    assert (backbone.extractor.window, backbone.extractor.size) == frames.shape[1:3]

    def noting(key):
        return lambda module, inputs, maps: found.update({key: maps.mean((2, 3, 4)) if maps.ndim > 2 else maps})

    parts = {stage: stage for stage in (*STAGES, "mixed_5c")} | ({"video_embedding": "fc"} if model == "vlm" else {})
    for key, part in parts.items():
        backbone.network.get_submodule(part).register_forward_hook(noting(key))
    with torch.inference_mode():
        features = backbone(frames)
    for key in parts:
        matches(found[key], case[f"out.{model}.{key}"])
    matches(features, F.normalize(case[f"out.{model}.{output}"]))
