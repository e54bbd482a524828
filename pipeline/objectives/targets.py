"""The positions that an objective predicts, and their mean within each group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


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

    def __len__(self) -> int:
        return self.rows.shape[0]

    def select(self, states: Tensor) -> Tensor:
        # Plain indexing would sum its gradient in an order that varies from run to run.
        return states.index_select(0, self.rows)

    def group_means(self, losses: Tensor) -> Tensor:
        """`(groups,)`. A group with no prediction gives 0, with the graph attached."""
        return losses.new_zeros(self.groups).index_add(0, self.group, losses * self.weight)
