"""Deciding, from the measurements, which videos and captions stay and where each caption goes."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from datamodules.batches.clips import span_of
from datamodules.core.errors import BadSample, UserError
from datamodules.core.progress import with_progress
from datamodules.core.record import Caption, Record
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.config.corpus import Criteria
from pipeline.corpus.curation.duplicates import NO_ORIGINAL, Fingerprints
from pipeline.corpus.curation.measurements import Measurement, Ragged

log = logging.getLogger("vidlang")

MISMATCHED_SHARE = 0.9
"""The default threshold is the score that this share of the mismatched pairs fall under."""
_SHIFT_GAIN = 0.5
"""In standard deviations of the mismatched scores. The best of many places always gains a little, by chance."""


class Fate(IntEnum):
    """A video's. Each applies only to those that the ones before it have left."""

    KEPT = 0
    UNREADABLE = 1
    OTHER_CATEGORY = 2
    OFF_TOPIC = 3
    LOW_SCORES = 4
    IN_TEST_SET = 5
    DUPLICATE = 6


@dataclass(frozen=True)
class Measured:
    captions: Measurement | None
    relevance: Measurement | None
    fingerprints: Measurement | None
    tests: list[Measurement]

    @property
    def own(self) -> list[Measurement]:
        return [one for one in (self.captions, self.relevance, self.fingerprints) if one]


class Judged(NamedTuple):
    caption: Caption
    """Where it now stands."""
    score: float | None
    shift: float
    passes: bool


class Verdict(NamedTuple):
    number: int
    key: str
    record: Record | None
    fate: Fate
    reason: str
    captions: list[Judged]


class Selection:
    """It holds a few numbers for each video. Those of captions are read again, a shard at a time."""

    def __init__(self, source: ShardSet, criteria: Criteria, measured: Measured, mismatched: np.ndarray) -> None:
        self.source, self.mismatched, self._measured, self._criteria = source, mismatched, measured, criteria
        self.has_scores = measured.captions is not None
        self._firsts = np.cumsum(source.counts) - source.counts
        self._least_gain = _SHIFT_GAIN * float(mismatched.std()) if len(mismatched) else 0.0
        self.min_score = criteria.min_score
        if self.min_score is None and len(mismatched):
            self.min_score = float(f"{np.quantile(mismatched, MISMATCHED_SHARE):.4g}")
        elif self.min_score is None and measured.captions:
            log.warning("a threshold takes two videos with captions to find, so all captions stay; give --min_score")
        self.fates = np.full(len(source), Fate.KEPT, np.uint8)
        self.originals = np.full(len(source), NO_ORIGINAL)
        for shard, first in enumerate(self._firsts):
            self.fates[[first + number for number in self._faults(shard)]] = Fate.UNREADABLE
        if criteria.categories:
            self._drop(~_in_categories(source, criteria.categories), Fate.OTHER_CATEGORY)
        if measured.relevance and criteria.keep_share:
            self._drop_least_relevant(measured.relevance, criteria.keep_share)
        if measured.captions:
            self._drop(np.concatenate([self._all_fail(shard) for shard in range(len(self._firsts))]), Fate.LOW_SCORES)
        if measured.fingerprints:
            prints = Fingerprints(measured.fingerprints, measured.tests)
            self.originals = prints.originals(self.fates == Fate.KEPT, not criteria.keep_duplicates)
            self._drop(self.originals >= len(source), Fate.IN_TEST_SET)
            self._drop(self.originals != NO_ORIGINAL, Fate.DUPLICATE)

    def verdicts(self, shard: int) -> Iterator[Verdict]:
        faults, columns = self._faults(shard), self.scores(shard) if self.has_scores else None
        for index in range(self.source.counts[shard]):
            number, stored = int(self._firsts[shard]) + index, self.source.read(shard, index)
            try:
                record = stored.record
            except BadSample as error:
                yield Verdict(number, stored.key, None, Fate.UNREADABLE, str(error), [])
                continue
            if columns is None or index in faults:
                judged = [Judged(caption, None, 0.0, True) for caption in record.captions]
            else:
                rows = zip(record.captions, *(column.of(index).tolist() for column in columns), strict=True)
                judged = [
                    Judged(_moved(one, shift, record), score, shift, passes) for one, score, shift, passes in rows
                ]
            fate = Fate(self.fates[number])
            yield Verdict(number, stored.key, record, fate, faults.get(index) or self._reason(number, fate), judged)

    def scores(self, shard: int) -> tuple[Ragged, Ragged, Ragged]:
        """Each caption's score where it now stands, its shift, and whether it passes."""
        assert self._measured.captions is not None
        own, best, shifts = (self._measured.captions.read(shard, n) for n in ("score", "best_score", "best_shift"))
        moves = best.values - own.values > self._least_gain
        # Rounded first, so that whoever compares a written score with the threshold gets the same answer.
        scores = np.where(moves, best.values, own.values).astype(np.float64).round(6)
        passes = scores >= (-math.inf if self.min_score is None else self.min_score)
        moved = np.where(moves, shifts.values, 0).astype(np.float64).round(3)
        return Ragged(scores, own.edges), Ragged(moved, own.edges), Ragged(passes, own.edges)

    def locate(self, number: int) -> tuple[ShardSet, StoredRecord]:
        """The test sets' records are numbered after the source's."""
        for shards in (self.source, *(test.source for test in self._measured.tests)):
            if number < len(shards):
                return shards, shards[number]
            number -= len(shards)
        raise IndexError(number)

    def _reason(self, number: int, fate: Fate) -> str:
        if fate in (Fate.IN_TEST_SET, Fate.DUPLICATE):
            shards, original = self.locate(int(self.originals[number]))
            return f"it is a copy of {original.record.video_id}" + f" in {shards.location}" * (fate == Fate.IN_TEST_SET)
        if fate == Fate.LOW_SCORES:
            return f"all of its captions score under {self.min_score:g}"
        if fate == Fate.OFF_TOPIC:
            return f"it is not among the {self._criteria.keep_share:.0%} that fit the query best"
        return "it is in none of the categories" if fate == Fate.OTHER_CATEGORY else ""

    def _faults(self, shard: int) -> dict[int, str]:
        return {number: reason for one in self._measured.own for number, reason in one.faults(shard).items()}

    def _drop(self, which: np.ndarray, fate: Fate) -> None:
        self.fates[which & (self.fates == Fate.KEPT)] = fate

    def _all_fail(self, shard: int) -> np.ndarray:
        """A video that never had captions stays, for its labels."""
        passes = self.scores(shard)[2]
        return (passes.counts > 0) & (np.bincount(passes.owners, passes.values, len(passes.counts)) == 0)

    def _drop_least_relevant(self, measurement: Measurement, share: float) -> None:
        relevance = np.zeros(len(self.source), np.float32)
        for shard, first in enumerate(self._firsts):
            found = measurement.read(shard, "relevance")
            relevance[first + found.owners] = found.values
        (left,) = (self.fates == Fate.KEPT).nonzero()
        self.fates[left[np.argsort(-relevance[left], kind="stable")[max(1, round(share * len(left))) :]]] = (
            Fate.OFF_TOPIC
        )


def require_categories(source: ShardSet, categories: tuple[str, ...]) -> None:
    """Reads only until it has met them all."""
    wanted, seen = {_spelling(name): name for name in categories}, Counter[str]()
    for stored in source:
        seen.update(names := _categories_of(stored))
        for name in names:
            wanted.pop(_spelling(name), None)
        if not wanted:
            return
    held = ", ".join(name for name, _ in seen.most_common(30)) or "none; select by --query instead"
    raise UserError(f"no video of {source.location} has the category {next(iter(wanted.values()))!r}. It has: {held}")


def _in_categories(source: ShardSet, categories: tuple[str, ...]) -> np.ndarray:
    wanted = set(map(_spelling, categories))
    records = with_progress(source, "Reading categories", len(source), transient=True)
    return np.fromiter((not wanted.isdisjoint(map(_spelling, _categories_of(one))) for one in records), bool)


def _categories_of(stored: StoredRecord) -> list[str]:
    """Labels of any kind count, as each dataset has its own word for a category."""
    try:
        return [label.name for label in stored.record.classes]
    except BadSample:
        return []


def _spelling(name: str) -> str:
    return " ".join(name.casefold().split())


def _moved(caption: Caption, shift: float, record: Record) -> Caption:
    if not shift:
        return caption
    start, end = span_of(caption, record.duration)
    return replace(caption, start=max(0.0, round(start + shift, 3)), end=min(record.duration, round(end + shift, 3)))
