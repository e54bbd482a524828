"""ClipBERT's trainable CNN, from frames to a grid of cells. No part of it uses batch statistics."""

import re
from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from pipeline.layers.transformer import Layer
from pipeline.models.clipbert.config import ClipBERTConfig

BLOCKS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
"""In each of `res2` to `res5`."""
_WITHOUT_BOTTLENECKS = ("resnet18", "resnet34")
_NORM_EPS = 1e-5
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_TINY_WIDTHS = (3, 16, 32, 48)
_TO_TIMM_NAMES = (
    (r"^stem\.", ""),
    *((f"^res{number + 1}", f"layer{number}") for number in range(1, 5)),
    (r"conv(\d)\.norm", r"bn\1"),
    (r"shortcut\.norm", "downsample.1"),
    (r"shortcut", "downsample.0"),
)


class FrozenNorm(nn.Module):
    """A batch norm that never changes."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        for name, value in (("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)):
            self.register_buffer(name, torch.full((channels,), value))

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight.float() * (self.running_var.float() + _NORM_EPS).rsqrt()
        return scale, self.bias.float() - self.running_mean.float() * scale


class NormedConv(nn.Module):
    """A convolution and a frozen norm. Folding the norm into the kernel spares a pass over the activations."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, gain: float = 1.0) -> None:
        super().__init__()
        self.stride, self.padding = stride, kernel // 2
        std = gain * (2 / (inputs * kernel**2)) ** 0.5
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel) * std)
        self.norm = FrozenNorm(outputs)

    def forward(self, maps: Tensor) -> Tensor:
        scale, shift = self.norm.scale_and_shift()
        return F.conv2d(maps, self.weight * scale[:, None, None, None], shift, self.stride, self.padding)


class Block(Layer):
    """A residual block. Random weights start it as its shortcut, since frozen norms do not keep the scale in check."""

    def __init__(self, inputs: int, inner: int, outputs: int, stride: int, stride_first: bool) -> None:
        super().__init__()
        self.conv3: NormedConv | None
        if inner == outputs:
            self.conv1, self.conv2 = NormedConv(inputs, inner, 3, stride), NormedConv(inner, outputs, 3, gain=0)
            self.conv3 = None
        else:
            self.conv1 = NormedConv(inputs, inner, 1, stride if stride_first else 1)
            self.conv2 = NormedConv(inner, inner, 3, 1 if stride_first else stride)
            self.conv3 = NormedConv(inner, outputs, 1, gain=0)
        self.shortcut = NormedConv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.conv2(F.relu(self.conv1(maps)))
        if self.conv3 is not None:
            branch = self.conv3(F.relu(branch))
        return F.relu(branch + (maps if self.shortcut is None else self.shortcut(maps)))


class Stem(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.conv1 = NormedConv(3, 64, 7, 2, gain)

    def forward(self, pixels: Tensor) -> Tensor:
        return F.max_pool2d(F.relu(self.conv1(pixels)), 3, 2, 1)


class Stage(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        for block in self:
            assert isinstance(block, Layer)
            input = block.run(input)
        return input


def _resnet(config: ClipBERTConfig) -> tuple[nn.Sequential, int]:
    """`stem` and `res2` to `res5` under Detectron2's names, and the width of their output."""
    detectron, expansion = config.cnn_style == "detectron2", 1 if config.cnn in _WITHOUT_BOTTLENECKS else 4
    network, width = nn.Sequential(), 64
    network.add_module("stem", Stem(gain=1 / _STD[0] if detectron else 1))
    for number, blocks in enumerate(BLOCKS[config.cnn]):
        stage, inner = Stage(), 64 * 2**number
        for block in range(blocks):
            stage.append(Block(width, inner, inner * expansion, 2 if number and not block else 1, detectron))
            width = inner * expansion
        network.add_module(f"res{number + 2}", stage)
    return network, width


def _tiny() -> tuple[nn.Sequential, int]:
    stages = (
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(1, outputs), nn.ReLU())
        for inputs, outputs in pairwise(_TINY_WIDTHS)
    )
    return nn.Sequential(*stages), _TINY_WIDTHS[-1]


class GridCNN(nn.Module):
    """uint8 `(frames, size, size, 3)` to fp32 `(frames, rows, columns, width)`, channels-last throughout."""

    def __init__(self, config: ClipBERTConfig) -> None:
        super().__init__()
        tiny = config.cnn == "tiny"
        self.backbone, width = _tiny() if tiny else _resnet(config)
        self.grid_encoder = nn.Conv2d(width, config.width, 3, padding=1, bias=False)
        self._unscaled_bgr = not tiny and config.cnn_style == "detectron2"
        self._frozen_stages = 0 if tiny else config.frozen_stages
        for stage in list(self.backbone)[: self._frozen_stages]:
            stage.requires_grad_(False)

    def forward(self, frames: Tensor) -> Tensor:
        # Python numbers, as sharded training would round buffers to half precision.
        if self._unscaled_bgr:
            channels = [frames[..., colour] - _MEAN[colour] for colour in (2, 1, 0)]
        else:
            channels = [(frames[..., colour] - _MEAN[colour]) / _STD[colour] for colour in (0, 1, 2)]
        maps = self.backbone(torch.stack(channels, 3).permute(0, 3, 1, 2))
        return F.relu(F.max_pool2d(self.grid_encoder(maps), 2)).permute(0, 2, 3, 1).float()

    def trainable_parts(self) -> list[nn.Module]:
        return [*list(self.backbone)[self._frozen_stages :], self.grid_encoder]

    def load_timm(self, tensors: dict[str, Tensor]) -> None:
        """Fill the ResNet from timm's of the same depth."""
        self.backbone.load_state_dict({name: tensors[_timm_name(name)] for name in self.backbone.state_dict()})


@cache
def frame_flops(config: ClipBERTConfig, size: int, backward: bool) -> int:
    """Of one frame's forward pass, counted on a copy that has shapes and no values."""
    with torch.device("meta"), torch.enable_grad():
        cnn = GridCNN(config)
        with FlopCounterMode(display=False) as counter:
            grid = cnn(torch.empty(1, size, size, 3, dtype=torch.uint8))
            if backward:
                grid.sum().backward()
    return counter.get_total_flops()


def _timm_name(name: str) -> str:
    for pattern, replacement in _TO_TIMM_NAMES:
        name = re.sub(pattern, replacement, name)
    return name
