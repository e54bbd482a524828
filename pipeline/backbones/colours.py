"""Features that need no weights: the colours, coarse layout and motion of a row's frames."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipeline.streams.colour_names import COLOUR_NAMES, LEVEL_BITS, colour_table

_SIDE = 32
_MOTION_SIDE = 16
_DIRECTIONS = 8
_LAYOUT_SCALE = 0.5
"""Layout has the most numbers, and would otherwise outweigh colour and motion in a distance."""


class Colours(nn.Module):
    """uint8 `(rows, window, size, size, 3)` to `(rows, 76)`, each number within a few units of zero.

    12  the share of each named colour
    12  the same among the pixels that stand out from the frame's median colour
     8  the main motion, along eight directions
    12  the mean colour of each quarter
    16  where pixels stand out, on a 4 x 4 grid
    16  where they change, on the same grid
    """

    def forward(self, frames: Tensor) -> Tensor:
        with torch.autocast("cuda" if frames.is_cuda else "cpu", enabled=False):
            pixels = frames.flatten(0, 1).permute(0, 3, 1, 2).float() / 255
            pixels = F.adaptive_avg_pool2d(pixels, _SIDE).unflatten(0, frames.shape[:2])  # (rows, window, 3, y, x)
            median = pixels.flatten(3).sort().values[..., _SIDE**2 // 2, None, None]
            standing_out = ((pixels - median).abs().amax(2) / 0.3).clamp(max=1).square()
            change = (pixels[:, -1] - pixels[:, 0]).abs().amax(1, keepdim=True)
            quarters = F.adaptive_avg_pool2d(pixels.mean(1), 2).flatten(1) * 2 - 1
            layout = torch.cat([quarters, _where(standing_out.mean(1, keepdim=True)), _where(change)], 1)
            return torch.cat([*_colour_shares(pixels, standing_out), _motion(pixels), _LAYOUT_SCALE * layout], 1)


def _colour_shares(pixels: Tensor, standing_out: Tensor) -> tuple[Tensor, Tensor]:
    red, green, blue = ((pixels * 255).round().long() >> (8 - LEVEL_BITS)).flatten(3).unbind(2)
    names = _table(pixels.device)[red, green, blue].flatten(1)
    is_named = names[:, None] == torch.arange(len(COLOUR_NAMES), device=pixels.device)[:, None]  # (rows, 12, pixels)
    prominent = (is_named * standing_out.flatten(1)[:, None]).mean(2)
    return 2 * is_named.float().mean(2), 3 * prominent / (prominent.sum(1, keepdim=True) + 0.002)


@cache
def _table(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(colour_table()).to(device)


def _where(amounts: Tensor) -> Tensor:
    cells = F.adaptive_avg_pool2d(amounts, 4).flatten(1)
    return cells / (cells.amax(1, keepdim=True) + 0.02)


def _motion(pixels: Tensor) -> Tensor:
    """The direction in which brightness flows (time's derivative times space's), which fades to zero when still."""
    small = F.adaptive_avg_pool2d(pixels.flatten(0, 1), _MOTION_SIDE)
    # Blurred, so that an edge which moves by a few pixels still overlaps itself.
    small = F.avg_pool2d(small, 3, stride=1, padding=1, count_include_pad=False).unflatten(0, pixels.shape[:2])
    in_time, between = small.diff(dim=1), (small[:, 1:] + small[:, :-1]) / 2
    # Weighted by the change itself, so that what moves counts for more than what slowly brightens.
    weighted = -in_time * in_time.abs()
    flow = torch.stack([(weighted * slope).sum((1, 2, 3, 4)) for slope in torch.gradient(between, dim=(4, 3))], 1)
    flow = flow / (flow.norm(dim=1, keepdim=True) + 1e-4)
    angles = torch.arange(_DIRECTIONS, device=pixels.device) * (2 * math.pi / _DIRECTIONS)
    return (flow[:, :1] * angles.cos() + flow[:, 1:] * angles.sin()).relu()
