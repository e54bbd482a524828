"""The positions that an objective predicts, and their mean within each group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.core import chance


@dataclass(frozen=True)
class Targets:
    """Each tensor is `(predictions,)`."""

    rows: Tensor
    """The rows of the model's flat states that predict."""
    labels: Tensor
    group: Tensor
    weight: Tensor
    """One over the number of predictions in the same group."""
    groups: int

    @classmethod
    def of(cls, rows: np.ndarray, labels: np.ndarray, group: np.ndarray, groups: int) -> Targets:
        weight = (1 / np.bincount(group, minlength=groups)[group]).astype(np.float32)
        rows_, labels_, group_, weight_ = map(torch.from_numpy, (rows, labels, group, weight))
        return cls(rows_, labels_, group_, weight_, groups)

    @classmethod
    def at(cls, selected: Sequence[np.ndarray], labels: Sequence[np.ndarray] | None, groups: int) -> Targets:
        """From a bool array for each sample, in groups of equal size. Rows count through all those arrays.

        `labels` has an array of the same length for each. Without it, a prediction's label is its row.
        """
        rows = np.flatnonzero(np.concatenate(selected))
        sample = np.repeat(np.arange(len(selected)), [len(flags) for flags in selected])[rows]
        chosen = rows if labels is None else np.concatenate(labels)[rows].astype(np.int64)
        return cls.of(rows, chosen, sample // (len(selected) // groups), groups)

    @classmethod
    def for_samples(cls, labels: Sequence[int | None] | np.ndarray, groups: int) -> Targets:
        """At most one prediction for each sample, in groups of equal size. Rows count samples."""
        rows = np.array([row for row, label in enumerate(labels) if label is not None], dtype=np.int64)
        chosen = np.array([labels[row] for row in rows], dtype=np.int64)
        return cls.of(rows, chosen, rows // max(1, len(labels) // groups), groups)

    def __len__(self) -> int:
        return self.rows.shape[0]

    def select(self, states: Tensor) -> Tensor:
        # Plain indexing would sum its gradient in an order that varies from run to run.
        return states.index_select(0, self.rows)

    def group_means(self, losses: Tensor) -> Tensor:
        """`(groups,)`. A group with no prediction gives 0, with the graph attached."""

        def means(rows: Tensor) -> Tensor:
            return rows.new_zeros(self.groups).index_add(0, self.group, rows * self.weight)

        return chance.averaged(losses, means, self.group)


def group_means(losses: Tensor, groups: int) -> Tensor:
    """For groups that have equally many predictions, one after another."""
    group = torch.arange(len(losses), device=losses.device) * groups // max(1, len(losses))
    return chance.averaged(losses, lambda rows: rows.view(groups, -1).mean(1), group)
