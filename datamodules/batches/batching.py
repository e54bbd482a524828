"""How the records of one optimiser step are split into groups, ranks and micro-batches."""

from dataclasses import dataclass

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.renaming import alias_of, former_keywords
from datamodules.shards.ordering.order import Order


@former_keywords(groups_per_pass="groups_per_micro_batch")
@dataclass(frozen=True)
class BatchPlan:
    """The groups of a step depend on the first two fields alone, so any cluster computes the same update."""

    global_batch_size: int
    group_size: int
    groups_per_micro_batch: int = 1
    world_size: int = 1
    groups_per_pass = alias_of("groups_per_micro_batch")
    passes = alias_of("micro_batches")

    def __post_init__(self) -> None:
        if min(self.global_batch_size, self.group_size, self.groups_per_micro_batch) < 1:
            raise UserError("global_batch_size, group_size and groups_per_micro_batch must each be at least 1")
        if self.global_batch_size % self.group_size:
            below = self.groups * self.group_size
            options = " or ".join(str(size) for size in (below, below + self.group_size) if size)
            raise UserError(
                f"global_batch_size {self.global_batch_size} does not divide into groups of {self.group_size}; "
                f"use {options}"
            )

    @property
    def groups(self) -> int:
        return self.global_batch_size // self.group_size

    @property
    def micro_batches(self) -> int:
        """Micro-batches in a step: the same on every rank, as their collectives must pair up."""
        return -(-self.groups // (self.world_size * self.groups_per_micro_batch))

    @former_keywords(forward_pass="micro_batch")
    def groups_of(self, rank: int, micro_batch: int) -> range:
        """The step's groups that one micro-batch of one rank computes. An empty range calls for a filler."""
        if self.groups < self.world_size:
            group = rank * self.groups // self.world_size
            return range(group, group + 1)
        first, stop = (self.groups * edge // self.world_size for edge in (rank, rank + 1))
        return range(*(first - (first - stop) * edge // self.micro_batches for edge in (micro_batch, micro_batch + 1)))

    def team_of(self, rank: int) -> range:
        """The ranks that split this rank's group among them. It is alone unless there are more ranks than groups."""
        if self.groups >= self.world_size:
            return range(rank, rank + 1)
        group = self.groups_of(rank, 0).start
        return range(*(-(-edge * self.world_size // self.groups) for edge in (group, group + 1)))

    def grouped_positions(self, order: Order, first_position: int) -> np.ndarray:
        """`(groups, group_size)` positions of one step. Sorting by lane keeps each rank on the same few lanes."""
        positions = first_position + np.arange(self.global_batch_size)
        return positions[np.argsort(order.lane_of(positions), kind="stable")].reshape(self.groups, self.group_size)
