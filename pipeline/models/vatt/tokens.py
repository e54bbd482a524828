"""Raw signals as tokens: patches of video, patches of waveform, and words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.layers.joining import Joint
from pipeline.models.vatt.config import VATTConfig

Grid = tuple[int, ...]


@dataclass(frozen=True)
class Tokens:
    """One modality of a batch. A sequence may be empty, and is then its aggregation token alone."""

    values: Tensor
    """`(tokens, ...)`: pixels, samples or word ids."""
    places: Tensor
    """`(tokens,)`: where each lay in the flattened `grid` before any were dropped."""
    grid: Grid
    joint: Joint
    """Its parts are the one aggregation token, then these tokens."""

    @classmethod
    def of(cls, values: Tensor, places: Sequence[np.ndarray], grid: Grid) -> Tokens:
        """`places` has an array for each sequence."""
        sequences = np.arange(len(places))
        joint = Joint.of([1], [len(some) for some in places], members=(np.zeros_like(sequences), sequences))
        return cls(values, torch.from_numpy(np.concatenate(places)), grid, joint)

    @classmethod
    def of_words(cls, ids: Tensor, counts: Sequence[int], config: VATTConfig) -> Tokens:
        return cls.of(ids, [np.arange(count) for count in counts], (config.text_positions,))

    @property
    def present(self) -> Tensor:
        """bool `(sequences,)`: those that are not empty."""
        return self.joint.mask.keys.lengths > 1


def video_patches(clips: Tensor, config: VATTConfig) -> tuple[Tensor, Grid]:
    """`(clips, frames, size, size, 3)` as `(clips, patches, pixels, 3)`, and the grid of times, rows and columns."""
    frames, size = config.patch_frames, config.patch_size
    grid = clips.shape[1] // frames, clips.shape[2] // size, clips.shape[3] // size
    cut = clips.reshape(len(clips), grid[0], frames, grid[1], size, grid[2], size, 3)
    return cut.permute(0, 1, 3, 5, 2, 4, 6, 7).reshape(len(clips), math.prod(grid), -1, 3), grid


def drop_tokens(count: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """DropToken: the places of the tokens that stay, of which there is at least one."""
    return np.sort(rng.permutation(count)[: max(1, round(count * (1 - rate)))])


def zero_centred(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1
