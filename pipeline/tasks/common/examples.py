"""The things that a task predicts, before and after they are read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.batches.clip_readers import Span
from pipeline.models.common.downstream import Seen


class Example(NamedTuple):
    """One thing to predict. It holds no arrays, so an evaluation can keep all of them."""

    span: Span
    target: Any
    """None if the dataset withholds it."""
    views: Sequence[Span] = ()
    """What the model is shown, if that is not the span."""
    given: Any = None
    """What else it is given, such as a question."""
    id: str | None = None

    def with_one_target(self, rng: np.random.Generator) -> Example:
        """Of one that has several, such as a clip's captions."""
        return self._replace(target=[self.target[rng.integers(len(self.target))]])


class Case(NamedTuple):
    """An example as it was read."""

    key: str
    example: Example
    seen: Sequence[Seen] = ()
    place: tuple[int, int] = (0, 0)
    """The number of its record in the set, and its own in the record."""

    def row(self, prediction: Any, target: Any, **more: Any) -> dict[str, Any]:
        """A line of `predictions.jsonl`."""
        (start, end), number = self.example.span, self.example.id
        return {
            "key": self.key,
            "id": number,
            "start": start,
            "end": end,
            **more,
            "prediction": prediction,
            "target": target,
        }


def in_batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[first : first + size] for first in range(0, len(items), size))
