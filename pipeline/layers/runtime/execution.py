"""How the forward pass that is under way does its heavy parts. Models say what to compute, and training says how."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from pipeline.layers.runtime.teams import Team


class StackRunner(Protocol):
    def run(self, layers: Sequence[nn.Module], inputs: Any) -> list[Tensor]: ...


@dataclass
class Execution:
    graphs: StackRunner | None = None
    team: Team | None = None
    word_scores: Callable[..., Tensor] | None = None
    """`vocabulary.unsliced_scores`, compiled."""
    flops: int | None = None
    """If it starts as a number, the heavy parts add their FLOPs to it, with those of their backward pass."""

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Execution | None] = ContextVar("execution", default=None)


def current() -> Execution:
    return _current.get() or Execution()


def count_flops(forward_flops: Callable[[], int], output: Tensor | None = None) -> None:
    """They count three times if `output` will get a gradient."""
    if (execution := current()).flops is not None:
        execution.flops += forward_flops() * (3 if output is not None and output.requires_grad else 1)


def by_rows(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which must give a row for each row of its inputs. A team's ranks each compute some."""
    team = current().team
    return function(*inputs) if team is None else team.by_rows(function, *inputs)
