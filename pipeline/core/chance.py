"""How often an objective's predictions are right, and what guessing would score.

A loss function notes its guesses, and whatever averages its rows over the groups files them with the result. All of
this does nothing unless a Tally is active, and none of it waits for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

COLUMNS = 5
"""Of figures: the chance loss, then a weight and, times that weight, three accuracies: the model's, a uniform guess's,
and that of the model's guesses for other rows."""


class Guesses(NamedTuple):
    """Each tensor has an entry for each prediction."""

    chance_loss: Tensor
    right: Tensor | None = None
    """None for a loss that has no right answer."""
    chance_accuracy: Tensor | None = None
    classes: tuple[Tensor, Tensor] | None = None
    """The guessed and the true class, where always naming the commonest would beat a uniform guess."""
    best_logit: Tensor | None = None
    weight: Tensor | int = 1
    """How much each counts in the accuracies."""

    @classmethod
    def among(cls, logits: Tensor, labels: Tensor, are_classes: bool = True) -> Guesses:
        """From logits along the last axis, of which minus infinity is no candidate."""
        candidates, guessed = (logits > -torch.inf).sum(-1).clamp(min=1).float(), logits.argmax(-1)
        return cls(candidates.log(), guessed == labels, 1 / candidates, (guessed, labels) if are_classes else None)

    @classmethod
    def of_shares(cls, logits: Tensor, shares: Tensor) -> Guesses:
        """For rows that may have several right classes, or none."""
        found, is_labelled = cls.among(logits, shares.argmax(1)), shares.any(1)
        right = shares.gather(1, logits.argmax(1, keepdim=True))[:, 0] > 0
        return found._replace(chance_loss=found.chance_loss * is_labelled, right=right, weight=is_labelled)

    def figures(self, group: Tensor | None = None) -> Tensor:
        zeros = torch.zeros_like(self.chance_loss)
        if self.right is None or self.chance_accuracy is None:
            return torch.stack([self.chance_loss, *[zeros] * (COLUMNS - 1)], -1)
        blind = zeros if self.classes is None or group is None else _right_for_others(*self.classes, group)
        shares = zeros + 1, self.right.float(), self.chance_accuracy + zeros, blind
        return torch.stack([self.chance_loss, *(share * self.weight for share in shares)], -1)


def _right_for_others(guessed: Tensor, labels: Tensor, group: Tensor) -> Tensor:
    """The share of the group's other rows for which each guess would be right."""

    def count(wanted: Tensor, among: Tensor) -> Tensor:
        ordered = among.sort().values
        return torch.searchsorted(ordered, wanted, right=True) - torch.searchsorted(ordered, wanted)

    offsets = group.long() << 32
    hits, others = count(offsets + guessed, offsets + labels) - (guessed == labels).long(), count(offsets, offsets) - 1
    return hits / others.clamp(min=1)


class Tally:
    """The figures of one forward pass."""

    def __init__(self) -> None:
        self.noted: list[Guesses] = []
        self.by_objective: dict[str, Tensor] = {}
        """`(groups, COLUMNS)`."""
        self._filed: list[tuple[Tensor, Tensor]] = []

    def file(self, loss: Tensor, figures: Tensor) -> None:
        self._filed.append((loss, figures))

    def figures_of(self, loss: Tensor | None) -> Tensor | None:
        """Without a loss, those that were filed last."""
        return next((figures for one, figures in reversed(self._filed) if loss is None or one is loss), None)


_tally: ContextVar[Tally | None] = ContextVar("tally", default=None)


@contextmanager
def tallying(wanted: bool = True) -> Iterator[Tally]:
    tally = Tally()
    token = _tally.set(tally if wanted else None)
    try:
        yield tally
    finally:
        _tally.reset(token)


def note(guesses: Callable[[], Guesses]) -> None:
    """For the rows of a loss that is about to be averaged."""
    if tally := _tally.get():
        with torch.no_grad():
            tally.noted.append(guesses())


def revise(change: Callable[[Guesses], Guesses]) -> None:
    if (tally := _tally.get()) and tally.noted:
        with torch.no_grad():
            tally.noted[-1] = change(tally.noted[-1])


def averaged(losses: Tensor, means: Callable[[Tensor], Tensor], group: Tensor | None = None) -> Tensor:
    """`means(losses)`, which has an entry for each group. The guesses noted for these rows are averaged likewise."""
    loss = means(losses)
    if tally := _tally.get():
        noted, tally.noted = [one for one in tally.noted if one.chance_loss.shape == losses.shape], []
        if noted:
            columns = torch.stack([one.figures(group) for one in noted]).sum(0).unbind(-1)
            tally.file(loss, torch.stack([means(column) for column in columns], -1))
    return loss


def added_up(first: Tensor, second: Tensor) -> Tensor:
    """The sum of two losses, whose accuracy is the mean of theirs."""
    loss = first + second
    if (tally := _tally.get()) and (found := [f for f in map(tally.figures_of, (first, second)) if f is not None]):
        tally.file(loss, torch.stack(found).sum(0))
    return loss


def claim(objective: str, loss: Tensor | None) -> None:
    """Give an objective the figures of this loss. None takes the last, for a loss that a module's hooks may replace."""
    if (tally := _tally.get()) and (figures := tally.figures_of(loss)) is not None:
        tally.by_objective.setdefault(objective, figures)


def readable(sums: Sequence[float]) -> dict[str, float]:
    """From figures that are averaged as their loss is. Empty for an objective that noted none."""
    chance, weight, right, uniform, blind = sums
    accuracies = {"accuracy": right / weight, "chance_accuracy": max(uniform, blind) / weight} if weight else {}
    return {"chance": chance} | accuracies if chance or weight else {}
