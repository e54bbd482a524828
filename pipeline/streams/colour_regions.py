"""A detector with no weights: each colour that covers enough of a frame is one region."""

import numpy as np

from datamodules.shards.format.manifest import NO_WEIGHTS, Extractor
from pipeline.streams.colour_names import COLOUR_NAMES, name_pixels
from pipeline.streams.detected import Regions, with_areas

_SMALLEST_SHARE = 0.01
_OUTLINE_SIDE = 4
_MOTION_SCALE = 8
"""Brings a shift of an eighth of the frame to about one."""

COLOUR_REGIONS = Extractor(
    "colour_regions",
    NO_WEIGHTS,
    width=3 + len(COLOUR_NAMES) + _OUTLINE_SIDE**2 + 1 + 2,
    size=64,
    window=2,
    kind="regions",
    classes=len(COLOUR_NAMES),
    class_names=COLOUR_NAMES,
)


def find_colour_regions(frames: np.ndarray) -> Regions:
    """The regions of the first of uint8 `(window, size, size, 3)` frames, largest first; at least one.

    A feature is the region's mean colour, its colour's name, its outline on a small grid, how much of its box it fills
    and how far it has moved by the last frame. Half of its distribution is its own colour, and half those in its box.
    """
    names, later = name_pixels(frames[0]), name_pixels(frames[-1])
    solid, solid_later = _without_edges(names), _without_edges(later)
    areas = _count_names(solid)
    largest_first = np.argsort(-areas, kind="stable")
    chosen = [name for name in largest_first if areas[name] >= _SMALLEST_SHARE * names.size]
    if not chosen:  # Noise, or a frame of a few pixels.
        solid, solid_later, chosen = names, later, [_count_names(names).argmax()]

    features, corners, classes = [], [], []
    for name in chosen:
        ys, xs = np.nonzero(solid == name)
        top, bottom, left, right = ys[0], ys[-1] + 1, xs.min(), xs.max() + 1
        in_box = names[top:bottom, left:right]
        own, shares = np.eye(len(COLOUR_NAMES))[name], _count_names(in_box) / in_box.size
        later_ys, later_xs = np.nonzero(solid_later == name)
        shift = np.array([later_xs.mean() - xs.mean(), later_ys.mean() - ys.mean()] if len(later_xs) else [0, 0])
        colour = frames[0][ys, xs].mean(0) / 127.5 - 1
        motion = np.tanh(_MOTION_SCALE * shift / len(names))
        features.append(np.concatenate([colour, own, _outline(in_box == name), [shares[name]], motion]))
        corners.append((left, top, right, bottom))
        classes.append((own + shares) / 2)
    boxes = with_areas(np.array(corners) / len(names))
    return Regions(np.array(features, np.float32), boxes, np.array(classes, np.float32))


def _without_edges(names: np.ndarray) -> np.ndarray:
    """Where two colours meet they blend into a third, so a pixel counts only if its four neighbours agree."""
    around = np.pad(names, 1, mode="edge")
    agreed = (around[:-2, 1:-1] == names) & (around[2:, 1:-1] == names)
    agreed &= (around[1:-1, :-2] == names) & (around[1:-1, 2:] == names)
    return np.where(agreed, names, len(COLOUR_NAMES))


def _count_names(names: np.ndarray) -> np.ndarray:
    return np.bincount(names.ravel(), minlength=len(COLOUR_NAMES))[: len(COLOUR_NAMES)]


def _outline(mask: np.ndarray) -> np.ndarray:
    """The share of each cell of a small grid that the mask covers, from 16 points in each."""
    points = (np.arange(4 * _OUTLINE_SIDE) + 0.5) / (4 * _OUTLINE_SIDE)
    sampled = mask[(points * mask.shape[0]).astype(int)][:, (points * mask.shape[1]).astype(int)]
    return sampled.reshape(_OUTLINE_SIDE, 4, _OUTLINE_SIDE, 4).mean((1, 3)).ravel()
