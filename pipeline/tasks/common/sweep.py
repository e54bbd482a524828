"""One pass over an evaluation set, shared among ranks. Its results come in stored order, whoever computed them.

Ranks take whole blocks of records, and no batch spans two blocks. So every example is computed in the same company,
and so with the same rounding, on any number of ranks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, ClassVar, Protocol, TypeVar

from datamodules.core.errors import BadSample, UserError
from datamodules.core.record import Record
from datamodules.evaluation_data import read_records
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.workers.loading import DEADLINE_SECONDS
from pipeline.core.devices import inferring
from pipeline.distributed.cluster import Cluster
from pipeline.models.common.downstream import Seen
from pipeline.tasks.common.examples import Case, Example, in_batches
from pipeline.tasks.common.ranking import Watch
from pipeline.tasks.common.viewing import Viewer

T = TypeVar("T")

BATCH_SIZE = 64
_BATCH_BYTES = 2**24
_ITEMS_AT_ONCE = 256


class ExampleSource(Protocol):
    """What a sweep needs of a Task."""

    needs: ClassVar[str]

    def examples(self, record: Record, viewer: Viewer) -> list[Example]: ...

    def see(self, stored: StoredRecord, viewer: Viewer, examples: list[Example], rng: None) -> list[list[Seen]]: ...


@dataclass
class Sweep:
    task: ExampleSource
    shards: ShardSet
    viewer: Viewer
    cluster: Cluster
    workers: int = 0
    batch_size: int = BATCH_SIZE
    deadline: float = DEADLINE_SECONDS
    quick: bool = False
    """For validation during training, which may leave out what is slow."""
    watch: Watch = iter
    unreadable: dict[str, Problem] = field(default_factory=dict)
    clips: int = 0

    def cases(self) -> list[Case]:
        """Every example, without reading any video."""
        return [case for case, _ in self._map(lambda cases: cases, seeing=False)]

    def map(self, predict: Callable[[list[Case]], Sequence[T]]) -> list[tuple[Case, T]]:
        """Each readable example with what `predict` gave for it, which must not refer to what was seen."""
        results = self._map(predict, seeing=True)
        self.clips = len({(case.place[0], case.example.span) for case, _ in results})
        return results

    def share(self, items: Sequence[Any], compute: Callable[[Sequence[Any]], Sequence[T]]) -> list[T]:
        """What `compute` gives for each of these items, which every rank holds."""
        cluster, blocks = self.cluster, list(in_batches(items, _ITEMS_AT_ONCE))
        with inferring(cluster.device):
            everyone = cluster.gather(
                [compute(block) for block in self.watch(blocks[cluster.rank :: cluster.world_size])]
            )
        return [one for n in range(len(blocks)) for one in everyone[n % len(everyone)][n // len(everyone)]]

    def _map(self, predict: Callable[[list[Case]], Sequence[Any]], seeing: bool) -> list[tuple[Case, Any]]:
        cluster, problems = self.cluster, list[Problem]()
        size = self.batch_size
        records = [n for n in range(len(self.shards)) if n // size % cluster.world_size == cluster.rank]

        def own_share() -> list[tuple[Case, Any]]:
            results: list[tuple[Case, Any]] = []
            reading = read_records(self.shards, partial(self._read, seeing), records, self.workers, self.deadline)
            with closing(reading), inferring(cluster.device):
                cases = readable(self.watch(reading), problems)
                blocks = (block for _, block in groupby(cases, lambda case: case.place[0] // size))
                for batch in (batch for block in blocks for batch in batches_of(block, size)):
                    results += zip((case._replace(seen=()) for case in batch), predict(batch), strict=True)
            return results

        everyone = cluster.gather((cluster.on_every_rank(own_share), problems))
        self.unreadable |= {problem.key: problem for _, some in everyone for problem in some}
        results = sorted((result for some, _ in everyone for result in some), key=lambda result: result[0].place)
        if not results:
            first = self.unreadable[min(self.unreadable)]
            raise UserError(f"no clip in {self.shards.location} can be scored; the first, {first.key}: {first.reason}")
        return results

    def _read(self, seeing: bool, number: int, stored: StoredRecord) -> list[Case]:
        examples = self.task.examples(stored.record, self.viewer)
        if not examples:
            raise BadSample(f"it has no {self.task.needs}")
        seen = self.task.see(stored, self.viewer, examples, None) if seeing else [[] for _ in examples]
        return [Case(stored.key, example, seen[n], (number, n)) for n, example in enumerate(examples)]


def readable(items: Iterable[T | Problem], problems: list[Problem]) -> Iterator[T]:
    for item in items:
        if isinstance(item, Problem):
            problems.append(item)
        else:
            yield item


def batches_of(items: Iterable[Any], most: int = BATCH_SIZE) -> Iterator[list[Any]]:
    """Of items that have `seen`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += sum(one.clip.nbytes for one in item.seen)
        if len(batch) == most or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
