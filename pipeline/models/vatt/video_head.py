"""The batch-normed head that takes video into the video-audio space, and from there into the video-text space.

Batch norm is computed over a whole pool of negatives, so it is the same however that pool is spread over devices.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_EPS = 1e-5
_AVERAGE_KEEPS = 0.9

Statistics = tuple[Tensor, Tensor]
"""A mean and a variance."""


class RunningStatistics(nn.Module):
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def update(self, mean: Tensor, variance: Tensor, taken: Tensor) -> None:
        """Nothing changes unless the bool `taken` is true."""
        for running, new in ((self.mean, mean), (self.variance, variance)):
            running.lerp_(new.flatten().where(taken, running), 1 - _AVERAGE_KEEPS)


class NormedProjection(nn.Module):
    """A Linear without a bias, then batch norm."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, input_width)))
        self.scale = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))
        self.flops_per_row = 2 * input_width * width

    def forward(self, inputs: Tensor, running: Statistics | None) -> Tensor:
        return project_and_norm(inputs, self.weight, self.scale, self.shift, running)[0]


def project_and_norm(
    inputs: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, running: Statistics | None = None
) -> tuple[Tensor, Statistics]:
    """fp32 outputs for `(..., records, width)` inputs, and the statistics used: without `running`, the records' own."""
    with torch.autocast(inputs.device.type, enabled=False):
        projected = F.linear(inputs.float(), weight.float())
    mean, variance = running or (projected.mean(-2, keepdim=True), projected.var(-2, correction=0, keepdim=True))
    return (projected - mean) * (variance + _EPS).rsqrt() * scale.float() + shift.float(), (mean, variance)
