"""Sequences made of several parts, such as a text and its frames."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datamodules.core.renaming import alias_of
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, ranges
from pipeline.layers.transformer import Subset

Lengths = Sequence[int] | np.ndarray | Tensor


@dataclass(frozen=True)
class Joint:
    """Each part is embedded as its own flat tensor; `Encoder(torch.cat(parts), joint.mask, joint.rows)` joins them.

    Positions are added beforehand, so the order of the parts changes nothing but which token comes first.
    """

    rows: Tensor
    """For each token of the sequences, its row in the concatenated parts."""
    mask: AttentionMask
    pattern = alias_of("mask")
    part_rows: tuple[Tensor, ...]
    """For each part, the rows of the encoder's output that hold its tokens, sequence after sequence."""
    firsts: Subset
    """The first token of each sequence. As an Encoder's `keep`, it spares the last layer all other rows."""

    @classmethod
    def of(cls, *lengths: Lengths, members: Sequence[np.ndarray] | None = None) -> Joint:
        """`lengths` has the lengths of each part's items, which may be zero.

        Sequence i joins item i of every part or, given `members`, item `members[part][i]`.
        """
        counts = [np.asarray(part, dtype=np.int64) for part in lengths]
        members = members or [np.arange(len(part)) for part in counts]
        bases = np.cumsum([0, *(part.sum() for part in counts[:-1])])
        starts = [base + np.cumsum(part) - part for base, part in zip(bases, counts, strict=True)]
        sources = np.stack([start[chosen] for start, chosen in zip(starts, members, strict=True)], 1)
        sizes = np.stack([part[chosen] for part, chosen in zip(counts, members, strict=True)], 1)
        places = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape)
        sequences = Packing.of(sizes.sum(1))
        return cls(
            torch.from_numpy(ranges(sources.ravel(), sizes.ravel())),
            AttentionMask.full(sequences),
            tuple(torch.from_numpy(ranges(place, size)) for place, size in zip(places.T, sizes.T, strict=True)),
            Subset(
                torch.from_numpy(places[:, 0].copy()), AttentionMask.full(Packing.of(np.ones(len(sizes))), sequences)
            ),
        )

    def split(self, states: Tensor) -> list[Tensor]:
        return [states.index_select(0, rows) for rows in self.part_rows]


def all_pairs(groups: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The members of every pair within each group, flattened from `(groups, first member, second member)`."""
    members = np.arange(groups * size).reshape(groups, size)
    first, second = np.broadcast_arrays(members[:, :, None], members[:, None, :])
    return first.ravel(), second.ravel()
