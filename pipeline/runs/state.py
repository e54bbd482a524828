"""Where a run stands."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypedDict

from datamodules.core.errors import VidlangError


class TrainingError(VidlangError):
    """The run cannot go on. Its checkpoints are unharmed, and the message says what to do."""

    on_every_rank = True


class Rollback(TypedDict):
    reason: str
    diverged_at: int
    """The step at which the run turned back."""
    skip_after: int
    """Once this step is done, the data goes on from `position`."""
    position: int


@dataclass
class LoopState:
    stage_steps: dict[str, int]
    step: int = 0
    """Optimiser steps done, over all stages."""
    position: int = 0
    """Records consumed or passed over: the whole state of the data."""
    bad_steps: int = 0
    """Steps in a row, up to this one, that were skipped as not finite."""
    skipped_records: int = 0
    skipped_steps: int = 0
    healthy_step: int = 0
    """The latest that was finite and no spike. It shows that the weights before it were good."""
    loss_levels: dict[str, list[float]] = field(default_factory=dict)
    """For each kind of step, the running mean of its loss and the number of steps behind that."""
    rollbacks: list[Rollback] = field(default_factory=list)
    changed_at: int = 0
    """The step from which the recipe, the data and the length have been what they are. No rollback goes past it."""
    stopped_early: bool = False
    """Whether a callback, such as EarlyStopping, has ended the run at this step."""

    @property
    def total_steps(self) -> int:
        return self.step if self.stopped_early else self.planned_steps

    @property
    def planned_steps(self) -> int:
        return sum(self.stage_steps.values())

    def stage_of(self, step: int) -> tuple[str, range]:
        """The stage that takes the step after `step` are done, and the values of `step` for which it does."""
        start = 0
        for name, steps in self.stage_steps.items():
            if step < start + steps:
                return name, range(start, start + steps)
            start += steps
        raise IndexError(f"the run ends at step {start}")

    def skip_records(self) -> bool:
        """Pass over those that a rollback left out after this step. Returns whether there were any."""
        before = self.position
        self.position = max([before, *(one["position"] for one in self.rollbacks if one["skip_after"] == self.step)])
        return self.position > before
