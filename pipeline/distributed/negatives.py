"""A pool of negatives that spans all ranks and micro-batches of a step, with the gradient of the whole batch.

Each micro-batch computes the loss over the whole pool, in which only its own embeddings carry a graph. The gradient
that reaches them is then exactly the full batch's, with no collective in the backward pass. With several micro-batches
a step, the pool comes from a first round without gradients, which uses the same dropout (gradient caching).
Where a team of ranks shares a group, its first rank gives the group's rows to the pool.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from datamodules.batches.batching import BatchPlan


def gather_pool(own_rows: list[Tensor], plan: BatchPlan, rank: int) -> Tensor:
    """`(global_batch_size, ...)` without a graph, from this rank's micro-batches. Every rank must call it."""
    own = torch.cat([e[: _given(plan, rank, index)] for index, e in enumerate(own_rows)]).detach()
    if plan.world_size == 1:
        return own
    counts = [
        sum(_given(plan, other, index) for index in range(plan.micro_batches)) for other in range(plan.world_size)
    ]
    padded = torch.cat([own, own.new_zeros(max(counts) - len(own), *own.shape[1:])])
    pool = padded.new_empty(len(counts) * len(padded), *padded.shape[1:])
    dist.all_gather_into_tensor(pool, padded)
    if min(counts) == max(counts):
        return pool
    return torch.cat([part[:count] for part, count in zip(pool.chunk(len(counts)), counts, strict=True) if count])


def with_live_rows(pool: Tensor, live: Tensor, plan: BatchPlan, rank: int, index: int) -> Tensor:
    """The pool with one micro-batch's rows replaced by `live`. A filler replaces none, and gets a zero gradient."""
    first, count = plan.groups_of(rank, index).start * plan.group_size, _records(plan, rank, index)
    # Gradients are averaged over ranks and passes, and only this pass of this team has a gradient for these rows.
    scaled = live.detach() + (live - live.detach()) * (plan.world_size * plan.micro_batches / len(plan.team_of(rank)))
    return torch.cat([pool[:first], scaled[:count], pool[first + count :]])


def _records(plan: BatchPlan, rank: int, index: int) -> int:
    return len(plan.groups_of(rank, index)) * plan.group_size


def _given(plan: BatchPlan, rank: int, index: int) -> int:
    return _records(plan, rank, index) if plan.team_of(rank).start == rank else 0
