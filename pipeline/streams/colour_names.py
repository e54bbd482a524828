"""Naming the colour of a pixel."""

import colorsys
from bisect import bisect
from functools import cache
from itertools import product

import numpy as np

COLOUR_NAMES = ("black", "grey", "white", "brown", "red", "orange", "yellow", "green", "cyan", "blue", "purple", "pink")
LEVEL_BITS = 4
"""A colour is looked up by this many leading bits of each channel."""

_HUES = ("red", "orange", "yellow", "green", "cyan", "blue", "purple", "pink", "red")
_HUE_ENDS_DEGREES = (15, 45, 70, 165, 200, 260, 310, 345)


def name_pixels(pixels: np.ndarray) -> np.ndarray:
    """uint8 RGB `(..., 3)` to `(...)` indices of COLOUR_NAMES."""
    levels = pixels >> (8 - LEVEL_BITS)
    return colour_table()[levels[..., 0], levels[..., 1], levels[..., 2]]


@cache
def colour_table() -> np.ndarray:
    """The index of the name of each level of red, green and blue."""
    levels = 2**LEVEL_BITS
    centres = [(level + 0.5) / levels for level in range(levels)]
    names = [COLOUR_NAMES.index(_name(*colour)) for colour in product(centres, repeat=3)]
    return np.array(names, np.uint8).reshape(levels, levels, levels)


def _name(red: float, green: float, blue: float) -> str:
    hue, saturation, value = colorsys.rgb_to_hsv(red, green, blue)
    if value < 0.2:
        return "black"
    if saturation < 0.2 or saturation * value < 0.1:
        return "white" if value > 0.8 else "grey"
    name = _HUES[bisect(_HUE_ENDS_DEGREES, 360 * hue)]
    if name in ("red", "orange", "yellow") and value < 0.55:
        return "brown"
    return "pink" if name == "red" and saturation < 0.45 and value > 0.8 else name
