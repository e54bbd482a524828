"""Telling when a run has diverged, from each step's loss and gradient norm. Every rank comes to the same verdict."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipeline.config.sections import TrainerConfig
from pipeline.runs.state import LoopState

_MEAN_OVER_STEPS = 50
_SETTLING_STEPS, _SETTLING_ALLOWANCE = 10, 100
"""A loss may rise manyfold in its first steps, as when a queue of negatives fills."""


@dataclass(frozen=True)
class Divergence:
    reason: str
    step: int
    position: int
    """That of the data after `step`."""


class HealthCheck:
    """It keeps what it knows in the loop's state, so a continued run judges as an unbroken one does."""

    def __init__(self, state: LoopState, config: TrainerConfig, scales_loss: bool) -> None:
        self._state, self._config, self._scales_loss = state, config, scales_loss

    def judge(self, step: int, kind: str, loss: float, gradient_norm: float, ends_stage: bool) -> str | None:
        """Why the run has diverged by this step, if it has. Losses are compared among steps of one `kind`."""
        state, is_finite = self._state, math.isfinite(gradient_norm)
        state.bad_steps = 0 if is_finite else state.bad_steps + 1
        mean, count = state.loss_levels.get(kind, [loss, 0])
        wide = self._bound(mean, _SETTLING_ALLOWANCE)
        bound = wide if count < _SETTLING_STEPS else self._bound(mean)
        if is_finite and loss <= bound:
            state.loss_levels[kind] = [mean + (loss - mean) / min(count + 1, _MEAN_OVER_STEPS), count + 1]
            state.healthy_step = step
            return None

        streak = step - state.healthy_step
        if streak < self._config.max_bad_steps:
            if not ends_stage:
                return None
            # No later step will show whether this passes. One hard batch does, as does fp16's search for a scale.
            if math.isfinite(loss) and ((streak == 1 and loss <= wide) or (self._scales_loss and loss <= bound)):
                state.healthy_step = step
                return None
        if state.bad_steps >= streak:
            what = f"{streak} steps in a row were not finite" if streak > 1 else "the stage's last step was not finite"
            return f"{what}, up to step {step}" if streak > 1 else f"{what} (step {step})"
        return f"the loss rose from about {mean:.3g} to {loss:.3g} between steps {state.healthy_step} and {step}"

    def _bound(self, mean: float, allowance: float = 1) -> float:
        factor = self._config.spike_factor
        # The floor of 1 keeps the noise of a loss near 0 from counting.
        return math.inf if factor is None else mean + allowance * (factor - 1) * max(abs(mean), 1)
