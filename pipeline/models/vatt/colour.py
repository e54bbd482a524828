"""Colour augmentation. A clip's changes make one affine map, which a worker draws and the device applies."""

import numpy as np
import torch
from torch import Tensor

_LUMA = np.array([0.299, 0.587, 0.114])
_CROSS_WITH_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
_MOST_CHANGE = np.array([0.25, 0.4, 0.4, 0.2])
"""Of brightness, on the scale from -1 to 1; of contrast and saturation, as shares; and of hue, in turns."""


def draw_colour_map(strength: float, rng: np.random.Generator) -> np.ndarray:
    """fp32 `(4, 3)`: a matrix for rows of zero-centred RGB, then an offset. At strength 0 it changes nothing."""
    brightness, contrast, saturation, hue = strength * _MOST_CHANGE * rng.uniform(-1, 1, 4)
    saturate = (1 + saturation) * np.eye(3) - saturation * _LUMA[:, None]
    cos, sin = np.cos(2 * np.pi * hue), np.sin(2 * np.pi * hue)
    turn_about_grey = cos * np.eye(3) + (1 - cos) / 3 + sin * _CROSS_WITH_GREY
    return np.vstack([(1 + contrast) * saturate @ turn_about_grey, np.full(3, brightness)]).astype(np.float32)


def recolour(pixels: Tensor, maps: Tensor) -> Tensor:
    """Apply `(clips, 4, 3)` maps to zero-centred `(..., 3)` pixels, of which each clip in turn has equally many."""
    with torch.autocast(pixels.device.type, enabled=False):
        changed = torch.baddbmm(maps[:, 3:], pixels.reshape(len(maps), -1, 3), maps[:, :3])
    return changed.clamp_(-1, 1).view(pixels.shape)
