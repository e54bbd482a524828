"""This process's place among the ranks, and the small collectives that keep them of one mind."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from datamodules.batches.batching import BatchPlan
from datamodules.core.errors import UserError, VidlangError
from pipeline.core.devices import pick_device
from pipeline.distributed.gloo_interface import choose_gloo_interface
from pipeline.layers.runtime.teams import Team

T = TypeVar("T")

_LONGEST_SUSPENSION = timedelta(days=20)  # Its milliseconds fit the 32 bits that `poll` takes.


@dataclass(frozen=True)
class Cluster:
    """Every rank must make each call on this, in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = None
    """A gloo group, so that agreeing on a flag never waits for the device."""
    saving_group: Any = None
    """Another, because the checkpoint thread's collectives must not interleave with the loop's."""

    @classmethod
    def join(cls, accelerator: str, timeout_seconds: float, always_group: bool) -> Cluster:
        """Join the ranks that torchrun's variables describe. Without those, this process is the only one."""
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        if world_size == 1 and not always_group:
            return cls(pick_device(accelerator))
        rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if world_size % local_size:
            raise UserError(f"{world_size} ranks do not divide into hosts of {local_size}; give every host as many")
        device = pick_device(accelerator, local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        timeout = _timeout(timeout_seconds)
        choose_gloo_interface()
        if not dist.is_initialized():
            alone: dict[str, Any] = {"store": dist.HashStore()} if world_size == 1 else {}
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, rank=rank, world_size=world_size, timeout=timeout, **alone)
        return cls(device, rank, world_size, local_rank, local_size, *_side_groups(timeout, dist.group.WORLD))

    @classmethod
    def of(cls, trainer: Any, timeout_seconds: float) -> Cluster:
        """The ranks that a Lightning Trainer has joined."""
        device = trainer.strategy.root_device
        if trainer.world_size == 1:
            return cls(device)
        choose_gloo_interface()
        groups = _side_groups(_timeout(timeout_seconds), dist.group.WORLD)
        return cls(device, trainer.global_rank, trainer.world_size, trainer.local_rank, trainer.num_devices, *groups)

    def gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self.group)
        return values

    def sum(self, *numbers: float) -> list[float]:
        totals = torch.tensor(numbers, dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(totals, group=self.group)
        return totals.tolist()

    def take_first_ranks(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite these CPU tensors with rank 0's."""
        for tensor in tensors if self.world_size > 1 else ():
            copy = tensor.contiguous()
            dist.broadcast(copy, 0, self.group)
            tensor.copy_(copy)

    def team_for(self, plan: BatchPlan) -> Team | None:
        """None for a rank that has its groups to itself."""
        if plan.groups >= self.world_size:
            return None
        teams = tuple(dict.fromkeys(plan.team_of(rank) for rank in range(self.world_size)))
        group, own = _team_group(teams, dist.group.WORLD), plan.team_of(self.rank)
        return Team(group, self.rank - own.start, len(own)) if len(own) > 1 else None

    def on_every_rank(self, function: Callable[[], T]) -> T:
        """Run `function` here. If it meets a user's or storage error on any rank, all ranks raise that error."""
        result: Any = None
        failure = None
        try:
            result = function()
        except VidlangError as error:
            failure = error
        for error_somewhere in self.gather(failure):
            if error_somewhere is not None:
                error_somewhere.on_every_rank = True
                raise error_somewhere
        return result

    def on_first_rank(self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 and give every rank its result or its error."""
        result: Any = self.on_every_rank(lambda: function() if self.rank == 0 else None)
        return self.gather(result)[0]


def outlast_suspension() -> None:
    """Leave it to the watchdog to end a hang. A collective's own timeout runs on while the job is suspended."""
    set_timeout = getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)  # Private in older torch.
    for group in dist.distributed_c10d._world.pg_map:
        set_timeout(_LONGEST_SUSPENSION, group)


def _timeout(watchdog_seconds: float) -> timedelta:
    """Longer than the watchdog's, so that a stuck rank prints its stack before the others give up on it."""
    return timedelta(seconds=watchdog_seconds + 60)


@cache
def _team_group(teams: tuple[range, ...], world: object) -> Any:
    return dist.new_subgroups_by_enumeration([list(team) for team in teams], _LONGEST_SUSPENSION)[0]


@cache
def _side_groups(timeout: timedelta, world: object) -> tuple[Any, Any]:
    """`world` is the default group, with which these end."""
    return dist.new_group(backend="gloo", timeout=timeout), dist.new_group(backend="gloo", timeout=timeout)
