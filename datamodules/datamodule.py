"""The LightningDataModule: any micro-batch of any step is computed from its number alone."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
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

Shards = ShardSet | str | os.PathLike[str]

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
    """On a step's first micro-batch, if asked for: the batches of all its micro-batches on this rank."""

    def pin_memory(self) -> MicroBatch[Batch]:
        return replace(self, batch=pinned(self.batch))


class VideoTextDataModule(LightningDataModule):
    """Serves `steps` optimiser steps from `first_position` on, as `plan.micro_batches` MicroBatch items each.

    Under a Trainer, the rank and the number of ranks are the Trainer's unless `rank` is given. `known_skips` gives the
    reason for each (position, key) that an earlier attempt at these steps found bad, so that a continued run makes the
    same substitutions without reading them. `collator` may also be a function that gives the collator for each of
    these steps, counted from 0. Without `steps_per_epoch`, all the steps are one epoch.
    """

    @former_keywords(builder="collator")
    def __init__(
        self,
        shards: Shards,
        collator: BatchCollator[Any, Any] | Callable[[int], BatchCollator[Any, Any]],
        plan: BatchPlan,
        *,
        steps: int,
        seed: int = 0,
        first_position: int = 0,
        rank: int | None = None,
        workers: int = 0,
        known_skips: Mapping[tuple[int, str], str] | None = None,
        whole_steps: bool = False,
        pin_memory: bool = False,
        decode_deadline: float = DEADLINE_SECONDS,
        records_in_flight: int = RECORDS_IN_FLIGHT,
        val_shards: Shards | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self._shards, self._val_shards, self._collator, self._plan = shards, val_shards, collator, plan
        self._steps, self._seed, self._first_position, self._rank = steps, seed, first_position, rank
        self._workers, self._pin_memory, self._deadline = workers, pin_memory, decode_deadline
        self._known_skips, self._whole_steps = known_skips or {}, whole_steps
        self._records_in_flight, self._steps_per_epoch = records_in_flight, steps_per_epoch
        self._loader: MicroBatchLoader | None = None
        self._restored: dict[str, int] | None = None

    def setup(self, stage: str | None = None) -> None:
        self._shards = _opened(self._shards)
        self._val_shards = None if self._val_shards is None else _opened(self._val_shards)

    def train_dataloader(self) -> MicroBatchLoader:
        self._close()
        shards, plan, rank = _opened(self._shards), self._plan, self._rank or 0
        if self.trainer is not None and self._rank is None:
            plan, rank = replace(plan, world_size=self.trainer.world_size), self.trainer.global_rank
        in_flight = self._records_in_flight if self._workers and shards.is_remote else 0
        where = shards.order(self._seed), self._seed, self._first_position, self._steps, rank
        items = _MicroBatches(shards, self._collator, plan, *where, self._known_skips, bool(in_flight))
        load = partial(_load_from, items, self._workers, self._pin_memory, self._deadline, in_flight)
        at_once = plan.micro_batches if self._whole_steps else 1
        self._loader = MicroBatchLoader(load, self._steps, plan.micro_batches, at_once, self._steps_per_epoch)
        if self._restored is not None:
            self._loader.load_state_dict(self._restored)
        self._restored = None
        return self._loader

    def val_dataloader(self) -> list[WholeSet]:
        """Its one batch is the validation set, because ranking compares every example with every other."""
        return [] if self._val_shards is None else [WholeSet(_opened(self._val_shards))]

    def state_dict(self) -> dict[str, Any]:
        """`position` counts the records before the step that comes next, and is the same on any number of ranks."""
        served = self._loader.state_dict() if self._loader else self._restored or {"step": 0, "micro_batch": 0}
        return served | {"position": self._first_position + served["step"] * self._plan.global_batch_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._close()
        self._loader, self._restored = None, {key: state_dict[key] for key in ("step", "micro_batch")}
        self._first_position = state_dict["position"] - state_dict["step"] * self._plan.global_batch_size

    def teardown(self, stage: str) -> None:
        self._close()

    def on_exception(self, exception: BaseException) -> None:
        self._close()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return replace(batch, batch=to_device(batch.batch, device)) if isinstance(batch, MicroBatch) else batch

    def _close(self) -> None:
        if self._loader is not None:
            self._loader.close()


@dataclass(eq=False)
class WholeSet:
    """A loader whose one batch is all of these shards."""

    shards: ShardSet

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[ShardSet]:
        yield self.shards


def _opened(shards: Shards) -> ShardSet:
    return shards if isinstance(shards, ShardSet) else ShardSet(shards)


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
    first_step: int = 0

    def __len__(self) -> int:
        return (self.steps - self.first_step) * self.plan.micro_batches

    def __getitem__(self, number: int) -> Item:
        step, index = divmod(number + self.first_step * self.plan.micro_batches, self.plan.micro_batches)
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
        has_captions = any(entry.captions for _, entry in self.shards.shards)
        raise UserError(
            f"found no usable record in {MAX_SUBSTITUTIONS} tries; the first, {key}: {reason}. "
            f"Run `vidlang check {self.shards.location}`"
            + f", or caption narrated videos with `vidlang transcribe {self.shards.location} --out DIR`"
            * (not has_captions)
        )


def _load_from(
    items: _MicroBatches, workers: int, pin_memory: bool, deadline: float, in_flight: int, step: int
) -> Generator[MicroBatch[Any], None, None]:
    return load_in_order(replace(items, first_step=step), workers, pin_memory, deadline, in_flight)


class MicroBatchLoader:
    """One stream of micro-batches, of which each iteration takes an epoch. Its workers live on between epochs.

    It has a length, because without one Lightning reads a batch ahead.
    """

    def __init__(
        self,
        load: Callable[[int], Generator[MicroBatch[Any], None, None]],
        steps: int,
        per_step: int,
        at_once: int,
        steps_per_epoch: int | None,
    ) -> None:
        self._load, self._steps, self._per_step, self._at_once = load, steps, per_step, at_once
        self._steps_per_epoch, self._served, self._was_restored = steps_per_epoch, 0, False
        self._stream: Generator[MicroBatch[Any], None, None] | None = None
        self.last_fetch = (0.0, 0.0)
        """When the latest micro-batch was asked for and when it arrived, by `time.perf_counter`."""

    def __len__(self) -> int:
        return (self._steps_per_epoch or self._steps) * self._per_step

    def __iter__(self) -> Iterator[MicroBatch[Any]]:
        is_spent = self._served >= self._steps * self._per_step
        if is_spent or not (self._steps_per_epoch or self._was_restored):
            self.close()
            self._served = 0
        self._was_restored = False
        self._stream = stream = self._stream or self._from(self._served)
        for _ in range(len(self)):
            asked = time.perf_counter()
            if (micro_batch := next(stream, None)) is None:
                return
            self._served, self.last_fetch = self._served + 1, (asked, time.perf_counter())
            yield micro_batch

    def state_dict(self) -> dict[str, int]:
        return dict(zip(("step", "micro_batch"), divmod(self._served, self._per_step), strict=True))

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.close()
        self._served, self._was_restored = state_dict["step"] * self._per_step + state_dict["micro_batch"], True

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def _from(self, number: int) -> Generator[MicroBatch[Any], None, None]:
        step, unwanted = divmod(number, self._per_step)
        with closing(self._load(step)) as items:
            yield from itertools.islice(self._with_step_batches(items), unwanted, None)

    def _with_step_batches(self, items: Iterator[MicroBatch[Any]]) -> Iterator[MicroBatch[Any]]:
        while together := list(itertools.islice(items, self._at_once)):
            if len(together) > 1:
                together[0] = replace(together[0], step_batches=tuple(item.batch for item in together))
            yield from together
