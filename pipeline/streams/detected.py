"""The regions of a frame or a clip, and how a stream stores them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from datamodules.shards.format.manifest import BOX_WIDTH


class Regions(NamedTuple):
    """float32 arrays with an entry for each region, the most prominent first."""

    features: np.ndarray
    boxes: np.ndarray
    """`(n, 5)`: x1 / W, y1 / H, x2 / W, y2 / H and the share of the frame's area."""
    classes: np.ndarray
    """`(n, classes)` probabilities."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)

    def first(self, most: int) -> Regions:
        return Regions(*(part[:most] for part in self))

    def packed(self, slots: int) -> np.ndarray:
        """`(slots, width + 5 + classes)`, as one row of a stream. Spare slots are zero."""
        table = np.concatenate(self.first(slots), axis=1)
        return np.pad(table, ((0, slots - len(table)), (0, 0)))

    @classmethod
    def unpacked(cls, table: np.ndarray, width: int) -> Regions:
        """From `(slots, width + 5 + classes)`, without the spare slots."""
        features, boxes, classes = np.split(table.astype(np.float32), [width, width + BOX_WIDTH], axis=1)
        totals = classes.sum(1, keepdims=True)  # Rounding to fp16 leaves them a little off one.
        used = totals[:, 0] > 0
        return cls(features[used], boxes[used], classes[used] / totals[used])


def with_areas(corners: np.ndarray) -> np.ndarray:
    """`(n, 4)` corners as shares of the frame's sides to `(n, 5)` boxes inside it."""
    corners = corners.clip(0, 1)
    return np.column_stack([corners, (corners[:, 2:] - corners[:, :2]).prod(1)]).astype(np.float32)
