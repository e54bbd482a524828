"""The LightningDataModule for training: any pass of any step is computed from its number alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from datamodules.batches.batching import BatchPlan
from datamodules.batches.phases import Refused, sample_together
from datamodules.batches.seeding import generators_at
from datamodules.core.errors import UserError
from datamodules.core.renaming import former_keywords
from datamodules.shards.ordering.order import Order
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.workers.loading import DEADLINE_SECONDS, RECORDS_IN_FLIGHT, Item, load_in_order, pinned, to_device

Sample = TypeVar("Sample")
Batch = TypeVar("Batch")
Batch_co = TypeVar("Batch_co", covariant=True)

MAX_SUBSTITUTIONS = 50
_RECORDS_TOGETHER = 32


class BatchCollator(Protocol[Sample, Batch_co]):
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
class MicroBatch(Generic[Batch]):
    """Whole groups for one rank. A filler repeats a real group so that the rank keeps step, and weighs nothing."""

    index: int
    """Its number within the step."""
    batch: Batch
    filler: bool
    keys: tuple[str, ...]
    """Of ranks that share a group only the first has keys and skips, so that each record is counted once."""
    skips: tuple[Skip, ...]
    step_batches: tuple[Batch, ...] = ()
    """On a step's first pass, if asked for: the batches of all its passes on this rank."""

    def pin_memory(self) -> MicroBatch[Batch]:
        return replace(self, batch=pinned(self.batch))


class VideoTextDataModule(LightningDataModule):
    """Serves `steps` optimiser steps from `first_position` on, as `plan.micro_batches` MicroBatch items each.

    The data state is that one position. `known_skips` gives the reason for each (position, key) that an earlier
    attempt at these steps found bad, so that a continued run makes the same substitutions without reading them.
    `collator` may also be a function that gives the collator for each of these steps, counted from 0.
    """

    @former_keywords(builder="collator")
    def __init__(
        self,
        shards: ShardSet,
        collator: BatchCollator[Any, Any] | Callable[[int], BatchCollator[Any, Any]],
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
        decode_deadline: float = DEADLINE_SECONDS,
        records_in_flight: int = RECORDS_IN_FLIGHT,
    ) -> None:
        super().__init__()
        in_flight = records_in_flight if workers and shards.is_remote else 0
        order, skips = shards.order(seed), known_skips or {}
        passes = _MicroBatches(shards, collator, plan, order, seed, first_position, steps, rank, skips, bool(in_flight))
        load = partial(load_in_order, passes, workers, pin_memory, decode_deadline, in_flight)
        self._loader = _MicroBatchLoader(len(passes), load, plan.micro_batches if whole_steps else 1)

    def train_dataloader(self) -> _MicroBatchLoader:
        return self._loader

    def teardown(self, stage: str) -> None:
        self._loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self._loader.close()

    def transfer_batch_to_device(self, batch: MicroBatch[Any], device: torch.device, dataloader_idx: int) -> Any:
        return replace(batch, batch=to_device(batch.batch, device))


class _Sampled(NamedTuple):
    key: str
    sample: Any
    skips: list[Skip]


@dataclass
class _MicroBatches:
    shards: ShardSet
    collator: BatchCollator[Any, Any] | Callable[[int], BatchCollator[Any, Any]]
    plan: BatchPlan
    order: Order
    seed: int
    first_position: int
    steps: int
    rank: int
    known_skips: Mapping[tuple[int, str], str]
    prefetches: bool

    def __len__(self) -> int:
        return self.steps * self.plan.micro_batches

    def __getitem__(self, number: int) -> Item:
        step, index = divmod(number, self.plan.micro_batches)
        positions = self.plan.grouped_positions(self.order, self.first_position + step * self.plan.global_batch_size)
        groups, size = self.plan.groups_of(self.rank, index), self.plan.group_size
        collator = self.collator(step) if callable(self.collator) else self.collator

        def assemble(parts: list[list[_Sampled]]) -> MicroBatch[Any]:
            sampled = [one for part in parts for one in part]
            samples = [one.sample for one in sampled]
            batch = collator.collate([samples[first : first + size] for first in range(0, len(samples), size)])
            if not groups:
                return MicroBatch(index, batch, True, (), ())
            if self.rank != self.plan.team_of(self.rank)[0]:
                return MicroBatch(index, batch, False, (), ())
            skips = tuple(skip for one in sampled for skip in one.skips)
            return MicroBatch(index, batch, False, tuple(one.key for one in sampled), skips)

        own = positions[groups or self.plan.groups_of(self.rank, 0)[:1]].ravel().tolist()
        together = 1 if self.prefetches else _RECORDS_TOGETHER  # A remote record waits in a thread of its own.
        shares = [own[first : first + together] for first in range(0, len(own), together)]
        return Item([partial(self._draw, collator, share) for share in shares], assemble)

    def _draw(self, collator: BatchCollator[Any, Any], positions: list[int]) -> list[_Sampled]:
        if self.prefetches and self.shards.is_piped:
            for position in positions:
                self.shards.prefetch(self.order.upcoming(position).shard)
        places = [self.order.locate(position) for position in positions]
        records = [self.shards.read(place.shard, place.record) for place in places]
        outcomes = self._outcomes(collator, dict(zip(positions, records, strict=True)), 0)
        return [
            self._substitute(collator, position, {stored.key: outcome.reason})
            if isinstance(outcome := outcomes[position], Refused)
            else _Sampled(stored.key, outcome, [])
            for position, stored in zip(positions, records, strict=True)
        ]

    def _outcomes(
        self, collator: BatchCollator[Any, Any], records: dict[int, StoredRecord], attempt: int
    ) -> dict[int, Any]:
        """The sample of the record at each position, or why it was refused."""
        reasons = {position: self.known_skips.get((position, stored.key)) for position, stored in records.items()}
        known = {position: Refused(reason) for position, reason in reasons.items() if reason is not None}
        positions = [position for position in records if position not in known]
        samples = sample_together(
            collator.sample,
            [records[position] for position in positions],
            generators_at(self.seed, positions),
            [1 + position * MAX_SUBSTITUTIONS + attempt for position in positions],
        )
        return known | dict(zip(positions, samples, strict=True))

    def _substitute(self, collator: BatchCollator[Any, Any], position: int, bad: dict[str, str]) -> _Sampled:
        for attempt in range(1, MAX_SUBSTITUTIONS):
            place = self.order.substitute(position, attempt)
            stored = self.shards.read(place.shard, place.record)
            if stored.key in bad:
                continue
            outcome = self._outcomes(collator, {position: stored}, attempt)[position]
            if not isinstance(outcome, Refused):
                return _Sampled(stored.key, outcome, [Skip(position, *skip) for skip in bad.items()])
            bad[stored.key] = outcome.reason
        key, reason = next(iter(bad.items()))
        raise UserError(
            f"found no usable record in {MAX_SUBSTITUTIONS} tries; the first, {key}: {reason}. "
            f"Run `vidlang check {self.shards.location}`"
        )


@dataclass(eq=False)
class _MicroBatchLoader:
    """It has a length, because without one Lightning reads a batch ahead."""

    length: int
    load: Callable[[], Generator[MicroBatch[Any], None, None]]
    at_once: int
    _items: Generator[MicroBatch[Any], None, None] | None = None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[MicroBatch[Any]]:
        self.close()
        self._items = items = self.load()
        while passes := list(itertools.islice(items, self.at_once)):
            if len(passes) > 1:
                passes[0] = replace(passes[0], step_batches=tuple(item.batch for item in passes))
            yield from passes

    def close(self) -> None:
        if self._items is not None:
            self._items.close()
