"""One group's arithmetic, split over the ranks of a team, for jobs that have more ranks than groups.

Every member has the whole group. It runs the transformer stacks on its share of the sequences, and backbones and
vocabulary heads on its share of the rows. Their outputs are gathered, so each member has all of the group's negatives
and computes the group's loss. The members' gradients add up to the gradient of the sum of those losses.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Team:
    """Its members must make the same calls in the same order."""

    group: Any
    member: int
    size: int

    def share_of(self, offsets: np.ndarray) -> range:
        """This member's sequences, of those that start at `offsets`. Shares have about equally many tokens."""
        middles = (offsets[:-1] + offsets[1:]) / 2
        edges = np.array([self.member, self.member + 1]) * int(offsets[-1]) / self.size
        return range(*middles.searchsorted(edges).tolist())

    def gather(self, own: Tensor, first: int, rows: int) -> Tensor:
        """All `rows` rows, of which this member has those from `first` on."""
        return _Sum.apply(F.pad(own, (0, 0) * (own.ndim - 1) + (first, rows - first - len(own))), self.group)

    def by_rows(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if (rows := len(inputs[0])) < self.size:
            return function(*inputs)
        first, stop = (rows * edge // self.size for edge in (self.member, self.member + 1))
        return self.gather(function(*(tensor[first:stop] for tensor in inputs)), first, rows)


class _Sum(torch.autograd.Function):
    """Every member's loss depends on the sum, so the gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _summed(own, group)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return _summed(upstream[0], ctx.group), None


def _summed(own: Tensor, group: Any) -> Tensor:
    total = own.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
