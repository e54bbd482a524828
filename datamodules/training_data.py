"""The LightningDataModule for training: any pass of any step is computed from its number alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import Dataset

from datamodules.batching import BatchPlan
from datamodules.errors import BadSample, UserError
from datamodules.loading import load_in_order, map_tensors, to_device
from datamodules.shards.order import RecordOrder
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord

Sample = TypeVar("Sample")
Batch = TypeVar("Batch")
Batch_co = TypeVar("Batch_co", covariant=True)

MAX_SUBSTITUTIONS = 50


class BatchBuilder(Protocol[Sample, Batch_co]):
    """A model's way from records to its batch. It runs in loader workers and does all index arithmetic."""

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        """Read and corrupt one record, drawing only from `rng`. Raises BadSample if it cannot be used."""

    def collate(self, groups: list[list[Sample]]) -> Batch_co: ...


@dataclass(frozen=True)
class Skip:
    position: int
    key: str
    reason: str


@dataclass(frozen=True)
class ForwardPass(Generic[Batch]):
    """Whole groups for one rank. A filler repeats a real group so that the rank keeps step, and weighs nothing."""

    index: int
    """Its number within the step."""
    batch: Batch
    filler: bool
    keys: tuple[str, ...]
    skips: tuple[Skip, ...]
    step_batches: tuple[Batch, ...] = ()
    """On a step's first pass, if asked for: the batches of all its passes on this rank."""

    def pin_memory(self) -> ForwardPass[Batch]:
        return replace(self, batch=map_tensors(self.batch, torch.Tensor.pin_memory))


class VideoTextDataModule(LightningDataModule):
    """Serves `steps` optimiser steps from `first_position` on, as `plan.passes` ForwardPass items each.

    The data state is that one position. `known_skips` gives the reason for each (position, key) that an earlier
    attempt at these steps found bad, so that a continued run makes the same substitutions without reading them.
    `builder` may also be a function that gives the builder for each of these steps, counted from 0.
    """

    def __init__(
        self,
        shards: ShardSet,
        builder: BatchBuilder[Any, Any] | Callable[[int], BatchBuilder[Any, Any]],
        plan: BatchPlan,
        *,
        steps: int,
        seed: int = 0,
        first_position: int = 0,
        rank: int = 0,
        workers: int = 0,
        known_skips: Mapping[tuple[int, str], str] | None = None,
        whole_steps: bool = False,
        pin_memory: bool = False,
    ) -> None:
        super().__init__()
        order = RecordOrder(shards.counts, seed)
        passes = _Passes(shards, builder, plan, order, seed, first_position, steps, rank, known_skips or {})
        self._loader = _PassLoader(passes, workers, pin_memory, plan.passes if whole_steps else 1)

    def train_dataloader(self) -> _PassLoader:
        return self._loader

    def teardown(self, stage: str) -> None:
        self._loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self._loader.close()

    def transfer_batch_to_device(self, batch: ForwardPass[Any], device: torch.device, dataloader_idx: int) -> Any:
        return replace(batch, batch=to_device(batch.batch, device))


@dataclass
class _Passes(Dataset[Any]):
    shards: ShardSet
    builder: BatchBuilder[Any, Any] | Callable[[int], BatchBuilder[Any, Any]]
    plan: BatchPlan
    order: RecordOrder
    seed: int
    first_position: int
    steps: int
    rank: int
    known_skips: Mapping[tuple[int, str], str]

    def __len__(self) -> int:
        return self.steps * self.plan.passes

    def __getitem__(self, number: int) -> ForwardPass[Any]:
        step, index = divmod(number, self.plan.passes)
        positions = self.plan.grouped_positions(self.order, self.first_position + step * self.plan.global_batch_size)
        groups = self.plan.groups_of(self.rank, index)
        builder = self.builder(step) if callable(self.builder) else self.builder
        skips: list[Skip] = []
        drawn = [
            [self._sample(builder, int(position), skips) for position in positions[group]]
            for group in groups or self.plan.groups_of(self.rank, 0)[:1]
        ]
        batch = builder.collate([[sample for _, sample in group] for group in drawn])
        if not groups:
            return ForwardPass(index, batch, True, (), ())
        return ForwardPass(index, batch, False, tuple(key for group in drawn for key, _ in group), tuple(skips))

    def _sample(self, builder: BatchBuilder[Any, Any], position: int, skips: list[Skip]) -> tuple[str, Any]:
        bad: dict[str, str] = {}
        for attempt in range(MAX_SUBSTITUTIONS):
            place = self.order.substitute(position, attempt) if attempt else self.order.locate(position)
            stored = self.shards.read(place.shard, place.record)
            if stored.key in bad:
                continue
            reason = self.known_skips.get((position, stored.key))
            if reason is None:
                try:
                    return stored.key, builder.sample(stored, np.random.default_rng([self.seed, position]))
                except BadSample as error:
                    reason = str(error)
            bad[stored.key] = reason
            skips.append(Skip(position, stored.key, reason))
        key, reason = next(iter(bad.items()))
        raise UserError(
            f"found no usable record in {MAX_SUBSTITUTIONS} tries; the first, {key}: {reason}. "
            f"Run `vidlang check {self.shards.location}`"
        )


@dataclass(eq=False)
class _PassLoader:
    """It has a length, because without one Lightning reads a batch ahead."""

    passes: _Passes
    workers: int
    pin_memory: bool
    passes_at_once: int
    _items: Generator[ForwardPass[Any], None, None] | None = None

    def __len__(self) -> int:
        return len(self.passes)

    def __iter__(self) -> Iterator[ForwardPass[Any]]:
        self.close()
        self._items = items = load_in_order(self.passes, self.workers, self.pin_memory)
        while passes := list(itertools.islice(items, self.passes_at_once)):
            if len(passes) > 1:
                passes[0] = replace(passes[0], step_batches=tuple(item.batch for item in passes))
            yield from passes

    def close(self) -> None:
        if self._items is not None:
            self._items.close()
