"""Where a run stands."""

from __future__ import annotations

from dataclasses import dataclass

from datamodules.errors import VidlangError


class TrainingError(VidlangError):
    """The run cannot go on. Its checkpoints are unharmed, and the message says what to do."""

    on_every_rank = True


@dataclass
class LoopState:
    stage_steps: dict[str, int]
    step: int = 0
    """Optimiser steps done, over all stages."""
    position: int = 0
    """Records consumed: the whole state of the data."""
    bad_steps: int = 0
    """Steps in a row, up to this one, that were skipped as not finite."""
    skipped_records: int = 0

    @property
    def total_steps(self) -> int:
        return sum(self.stage_steps.values())

    def stage_of(self, step: int) -> tuple[str, range]:
        """The stage that takes the step after `step` are done, and the values of `step` for which it does."""
        start = 0
        for name, steps in self.stage_steps.items():
            if step < start + steps:
                return name, range(start, start + steps)
            start += steps
        raise IndexError(f"the run ends at step {start}")
