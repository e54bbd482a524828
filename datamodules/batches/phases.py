"""Making several samples phase by phase: parsing them all, then reading them all, then tokenising them all.

Taken one record at a time, the phases push each other's code and tables out of the processor's caches.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from datamodules.core.errors import BadSample
from datamodules.shards.stored import StoredRecord
from datamodules.workers.heartbeat import suspected

P = ParamSpec("P")
T = TypeVar("T")
Phases = Generator[None, None, T]


class Refused(NamedTuple):
    """Stands for a sample that raised BadSample."""

    reason: str


def in_phases(phases: Callable[P, Phases[T]]) -> Callable[P, T]:
    """Decorates a collator's `sample` that has a bare `yield` between its phases. To a caller it is a plain method."""

    @wraps(phases)
    def sample(*arguments: P.args, **options: P.kwargs) -> T:
        running = phases(*arguments, **options)
        try:
            while True:
                next(running)
        except StopIteration as stop:
            return stop.value

    _PHASES[sample] = phases
    return sample


# Not an attribute of the method, which `functools.wraps` would copy to a wrapper that must not be passed over.
_PHASES: dict[Any, Callable[..., Phases[Any]]] = {}


def sample_together(
    sample: Callable[..., T],
    records: Sequence[StoredRecord],
    generators: Sequence[np.random.Generator],
    suspects: Sequence[int],
) -> list[T | Refused]:
    """`sample` of each record with its own generator. A hang or a crash is blamed on that record's suspect."""
    if phases := _PHASES.get(getattr(sample, "__func__", None)):
        start = partial(phases, sample.__self__)  # type: ignore[attr-defined]
    else:
        start = partial(_in_one_phase, sample)
    outcomes: list[Any] = [None] * len(records)
    running = list(zip(range(len(records)), map(start, records, generators), map(suspected, suspects), strict=True))
    while running:
        unfinished = []
        for entry in running:
            number, remaining, blamed = entry
            try:
                with blamed:
                    next(remaining)
                unfinished.append(entry)
            except StopIteration as stop:
                outcomes[number] = stop.value
            except BadSample as error:
                outcomes[number] = Refused(str(error))
        running = unfinished
    return outcomes


def _in_one_phase(sample: Callable[..., T], stored: StoredRecord, rng: np.random.Generator) -> Phases[T]:
    yield from ()
    return sample(stored, rng)
