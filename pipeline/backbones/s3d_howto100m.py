"""The gated S3D that Miech et al. (2020) trained on HowTo100M. Its parts are named as in their released file."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FILE_NAME = "s3d_howto100m.pth"
ORIGIN = "https://github.com/antoine77340/S3D_HowTo100M"

Triple = tuple[int, int, int]

_STAGES = {
    "3": {"b": (64, 96, 128, 16, 32, 32), "c": (128, 128, 192, 32, 96, 64)},
    "4": {
        "b": (192, 96, 208, 16, 48, 64),
        "c": (160, 112, 224, 24, 64, 64),
        "d": (128, 128, 256, 24, 64, 64),
        "e": (112, 144, 288, 32, 64, 64),
        "f": (256, 160, 320, 32, 128, 128),
    },
    "5": {"b": (256, 160, 320, 32, 128, 128), "c": (384, 192, 384, 48, 128, 128)},
}
"""Each block's widths: branch 0, inside and after branch 1, inside and after branch 2, and branch 3."""
_POOLS: dict[str, tuple[Triple, Triple]] = {
    "2": ((1, 3, 3), (1, 2, 2)),
    "3": ((1, 3, 3), (1, 2, 2)),
    "4": ((3, 3, 3), (2, 2, 2)),
    "5": ((2, 2, 2), (2, 2, 2)),
}
"""The kernel and the stride of the pool that begins each stage."""


class S3D(nn.Sequential):
    """Pixels from 0 to 1, `(rows, 3, frames, size, size)`, to a feature of unit length for each row.

    That is the mean of the last block, or with `embedding_width` its projection into the authors' space of texts.
    """

    def __init__(self, embedding_width: int | None = None) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            space_to_depth=_SpaceToDepth(),
            conv1=_convolutions(24, 64, ((2, 4, 4), (1, 2, 2))),
            trim=_WithoutFirstSlices(),
            maxpool_2a=_pool("2"),
            conv_2b=_pointwise(64, 64),
            conv_2c=_separable(64, 192),
            gating=_Gate(192),
        )
        width = 192
        for stage, blocks in _STAGES.items():
            layers[f"maxpool_{stage}a"] = _pool(stage)
            for letter, widths in blocks.items():
                layers[f"mixed_{stage}{letter}"] = block = _Block(width, widths)
                width = block.width
        layers["mean"] = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten())
        if embedding_width:
            layers["fc"] = nn.Linear(width, embedding_width)
        super().__init__(layers)

    def forward(self, input: Tensor) -> Tensor:
        return F.normalize(super().forward(input).float(), dim=1)


class _SpaceToDepth(nn.Module):
    """Each cube of 2 frames, rows and columns becomes channels, in that order and then by colour."""

    def forward(self, pixels: Tensor) -> Tensor:
        cubes = pixels.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        return cubes.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)


class _WithoutFirstSlices(nn.Module):
    """The weights come from TensorFlow, which pads an even kernel less at the start than at the end."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps[:, :, 1:, 1:, 1:]


class _Gate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc = nn.Linear(width, width)

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.fc(maps.mean((2, 3, 4))).sigmoid()[..., None, None, None]


class _Block(nn.Module):
    def __init__(self, inputs: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        b0, inner1, b1, inner2, b2, b3 = widths
        self.width = b0 + b1 + b2 + b3
        self.conv_b0 = _pointwise(inputs, b0)
        self.conv_b1_a, self.conv_b1_b = _pointwise(inputs, inner1), _separable(inner1, b1)
        self.conv_b2_a, self.conv_b2_b = _pointwise(inputs, inner2), _separable(inner2, b2)
        self.pool_b3, self.conv_b3_b = nn.MaxPool3d(3, stride=1, padding=1), _pointwise(inputs, b3)
        self.gating_b0, self.gating_b1, self.gating_b2, self.gating_b3 = map(_Gate, (b0, b1, b2, b3))

    def forward(self, maps: Tensor) -> Tensor:
        branches = [
            self.gating_b0(self.conv_b0(maps)),
            self.gating_b1(self.conv_b1_b(self.conv_b1_a(maps))),
            self.gating_b2(self.conv_b2_b(self.conv_b2_a(maps))),
            self.gating_b3(self.conv_b3_b(self.pool_b3(maps))),
        ]
        return torch.cat(branches, 1)


def _convolutions(inputs: int, outputs: int, *kernels_and_paddings: tuple[Triple, Triple]) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (kernel, padding) in enumerate(kernels_and_paddings, 1):
        layers[f"conv{number}"] = nn.Conv3d(inputs, outputs, kernel, padding=padding, bias=False)
        layers[f"bn{number}"], layers[f"relu{number}"] = nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)
        inputs = outputs
    return nn.Sequential(layers)


def _pointwise(inputs: int, outputs: int) -> nn.Module:
    return _convolutions(inputs, outputs, ((1, 1, 1), (0, 0, 0)))


def _separable(inputs: int, outputs: int) -> nn.Module:
    return _convolutions(inputs, outputs, ((1, 3, 3), (0, 1, 1)), ((3, 1, 1), (1, 0, 0)))


def _pool(stage: str) -> nn.Module:
    kernel, stride = _POOLS[stage]
    frames, rows, columns = (extent - step for extent, step in zip(kernel, stride, strict=True))
    return nn.Sequential(nn.ZeroPad3d((0, columns, 0, rows, 0, frames)), nn.MaxPool3d(kernel, stride, ceil_mode=True))
