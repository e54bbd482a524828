"""The gradients that stand in for torch's on CUDA in deterministic mode. Their values are checked here, on a CPU."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from datamodules import UserError
from pipeline.backbones import build_backbone
from pipeline.backbones.deterministic import DeterministicGradients
from tests import cuda_lane
from tests.support import train_toy

LINE, PLANE, VOLUME = (2, 3, 11), (2, 3, 7, 10), (2, 3, 5, 7, 6)
CALLS = {
    "global max": (nn.AdaptiveMaxPool2d(1), PLANE),
    "adaptive max 1d": (nn.AdaptiveMaxPool1d(4), LINE),
    "adaptive max 2d": (nn.AdaptiveMaxPool2d((3, None)), PLANE),
    "adaptive max 3d": (nn.AdaptiveMaxPool3d((2, 3, 4)), VOLUME),
    "overlapping max 3d": (nn.MaxPool3d(3, 1, 1), VOLUME),
    "strided max 3d": (nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1), ceil_mode=True), VOLUME),
    "adaptive mean 1d": (nn.AdaptiveAvgPool1d(4), LINE),
    "adaptive mean 2d": (nn.AdaptiveAvgPool2d((3, 4)), PLANE),
    "adaptive mean of one sample": (nn.AdaptiveAvgPool2d((3, 4)), PLANE[1:]),
    "adaptive mean 3d": (nn.AdaptiveAvgPool3d((2, None, 4)), VOLUME),
    "mean 3d over padding": (nn.AvgPool3d(3, 2, 1), VOLUME),
    "mean 3d without padding": (nn.AvgPool3d(3, 2, 1, count_include_pad=False, ceil_mode=True), VOLUME),
    "mean 3d with a divisor": (nn.AvgPool3d(2, divisor_override=3), VOLUME),
    "linear": (partial(F.interpolate, size=17, mode="linear"), LINE),
    "bilinear": (nn.Upsample(scale_factor=1.7, mode="bilinear", align_corners=True), PLANE),
    "bicubic": (partial(F.interpolate, size=(4, 13), mode="bicubic", antialias=True), PLANE),
    "trilinear": (partial(F.interpolate, scale_factor=2, mode="trilinear"), VOLUME),
    "area": (lambda maps: F.interpolate(input=maps, size=(3, 4), mode="area"), PLANE),
    "reflection": (nn.ReflectionPad2d((1, 2, 3, 0)), PLANE),
}
NOT_DETERMINISTIC = ("adaptive", "pool3d", "upsample", "reflection")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


def gradients(output, inputs):
    """And the operators that made them which torch refuses on CUDA."""
    upstream = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(1))
    with Operators() as operators:
        found = torch.autograd.grad(output, inputs, upstream)
    return found, {name for name in operators.names if "backward" in name and any(k in name for k in NOT_DETERMINISTIC)}


@pytest.mark.parametrize("name", CALLS)
def test_values_are_identical_and_gradients_equal_without_torchs_backward(name):
    call, shape = CALLS[name]
    # After a ReLU many maxima are tied, and the gradient must go to the same one.
    maps = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).round().requires_grad_()
    plain = call(maps)
    with DeterministicGradients("mine"):
        mended = call(maps)
    (expected, refused), (found, left) = gradients(plain, [maps]), gradients(mended, [maps])
    assert torch.equal(mended, plain) and refused and not left
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["tiny", "s3d"])
def test_a_backbone_keeps_its_features_and_gradients(name):
    torch.manual_seed(0)
    backbone = build_backbone(name, "random", size=32)
    frames = torch.randint(256, (1, backbone.extractor.window, 32, 32, 3), dtype=torch.uint8)
    plain, parameters = backbone(frames), list(backbone.parameters())
    with DeterministicGradients(name):
        mended = backbone(frames)
    (expected, refused), (found, left) = gradients(plain, parameters), gradients(mended, parameters)
    assert torch.equal(mended, plain) and refused and not left
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize(
    "call",
    [
        lambda maps: F.grid_sample(maps, torch.zeros(2, 3, 3, 2), align_corners=False),
        nn.FractionalMaxPool2d(2, output_size=3),
        nn.AdaptiveMaxPool2d(2, return_indices=True),
    ],
)
def test_what_cannot_be_mended_is_refused_only_if_it_needs_a_gradient(call):
    with DeterministicGradients("mine"):
        call(torch.ones(PLANE))
        with pytest.raises(UserError, match=r"mine uses \w+, whose gradient.*--trainer.deterministic false"):
            call(torch.ones(PLANE, requires_grad=True))


def backward_on_lane(name):
    """The waits for the device in a second backward pass."""
    backbone = build_backbone(name, "random", size=32).cuda()
    frames = torch.zeros(2, backbone.extractor.window, 32, 32, 3, dtype=torch.uint8, device="cuda")
    torch.use_deterministic_algorithms(True)
    for _ in range(2):
        before = cuda_lane.counts()
        with torch.autocast("cuda", torch.bfloat16):
            features = backbone(frames)
        features.sum().backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())
    return (cuda_lane.counts() - before).waits


def refused_on_lane(mended):
    torch.use_deterministic_algorithms(True)
    refused = []
    for name, (call, shape) in CALLS.items():
        with DeterministicGradients("mine") if mended else nullcontext():
            output = call(torch.zeros(shape, device="cuda", requires_grad=True))
        try:
            output.sum().backward()
        except RuntimeError as error:
            assert "does not have a deterministic implementation" in str(error)
            refused.append(name)
    return refused


@pytest.mark.slow
@pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))
def test_cuda_in_deterministic_mode_refuses_none_of_them_and_never_waits(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # As Lightning sets it.
    cases = [partial(refused_on_lane, False), partial(refused_on_lane, True)]
    plain, mended, *waits = cuda_lane.attempt(*cases, *(partial(backward_on_lane, name) for name in ("tiny", "s3d")))
    assert {"global max", "adaptive mean 2d", "mean 3d over padding"} <= set(plain.value) and mended.value == []
    assert [outcome.value for outcome in waits] == [0, 0]


@pytest.mark.slow
@pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))
def test_the_tiny_backbone_trains_on_cuda_in_deterministic_mode(videos, tmp_path):
    settings = {"accelerator": "cuda", "deterministic": True, "steps": 2, "compile": False, "cuda_graphs": False}
    overrides = {f"trainer.{key}": value for key, value in settings.items()}
    assert cuda_lane.run(partial(train_toy, videos, tmp_path, overrides)).finished
