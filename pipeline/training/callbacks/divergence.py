"""Telling when a run has diverged, from each step's loss and gradient norm. Every rank comes to the same verdict."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from pipeline.config.sections import TrainerConfig
from pipeline.runs.state import LoopState, TrainingError
from pipeline.training.callbacks.base import StepCallback
from pipeline.training.lightning_module import VideoTextModule
from pipeline.training.step import Step

log = logging.getLogger("vidlang")

_MEAN_OVER_STEPS = 50
_SETTLING_STEPS, _SETTLING_ALLOWANCE = 10, 100
"""A loss may rise manyfold in its first steps, as when a queue of negatives fills."""


@dataclass(frozen=True)
class Divergence:
    reason: str
    step: int
    position: int
    """That of the data after `step`."""


class Diverged(TrainingError):
    def __init__(self, divergence: Divergence) -> None:
        super().__init__(divergence)
        self.divergence = divergence

    def __str__(self) -> str:
        return f"the run has diverged: {self.divergence.reason}. Go on from an earlier checkpoint with a lower rate"


class DivergenceGuard(StepCallback):
    """Raises TrainingError after `max_bad_steps` in a row that are not finite or exceed `spike_factor` times the mean.

    A step's figures are read one step late, when the device has long had them, unless something needs them sooner.
    """

    def __init__(
        self,
        spike_factor: float | None = 3.0,
        max_bad_steps: int = 25,
        on_skip: Callable[[int, str, list[str]], None] | None = None,
    ) -> None:
        """`on_skip` is told of each step that was not finite: its number, why, and the keys that may be at fault."""
        self._config = TrainerConfig(spike_factor=spike_factor, max_bad_steps=max_bad_steps)
        self._on_skip = on_skip
        self._unjudged: Step | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        state, self._unjudged = module.state, None
        if not state.loss_levels:  # The earlier steps had no guard.
            state.healthy_step = state.step - state.bad_steps
        self._health = HealthCheck(state, self._config, scales_loss=module.settings.precision == "fp16")

    def numbers_to_sum(self, module: Any) -> dict[str, float]:
        return {"earlier_loss": self._unjudged.own_loss if self._unjudged else 0}

    def on_step_end(self, trainer: Trainer, module: VideoTextModule) -> None:
        earlier_loss = module.summed("earlier_loss")
        earlier, self._unjudged = self._unjudged, module.last_step
        if earlier:
            self._judge(module, earlier, earlier_loss, is_last=False)
        if module.state.step == module.settings.steps.stop:
            self.confirm_step(module, is_last=True)

    def confirm_step(self, module: Any, is_last: bool) -> None:
        step, self._unjudged = self._unjudged, None
        if step:
            self._loss = module.cluster.sum(step.own_loss)[0]
            self._judge(module, step, self._loss, is_last)
        elif is_last and module.state.healthy_step < module.state.step:
            step = module.last_step
            _raise_if(self._health.judge_bad_step(step.number, step.kind, self._loss, ends_stage=True), step)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.confirm_step(module, is_last=False)

    def _judge(self, module: VideoTextModule, step: Step, loss: float, is_last: bool) -> None:
        if not math.isfinite(step.gradient_norm):
            self._report_skipped(module, step)
        _raise_if(self._health.judge(step.number, step.kind, loss, step.gradient_norm, is_last), step)

    def _report_skipped(self, module: VideoTextModule, step: Step) -> None:
        ranks = module.cluster.gather((math.isfinite(step.own_loss), step.keys))
        culprits = [rank for rank, (finite, _) in enumerate(ranks) if not finite]
        reason = "the gradient is not finite"
        if culprits:
            reason = f"the loss is not finite on rank {', '.join(map(str, culprits))}"
        keys = [key for rank in culprits or range(len(ranks)) for key in ranks[rank][1]]
        module.state.skipped_steps += 1
        if self._on_skip:
            self._on_skip(step.number, reason, keys)
        elif module.cluster.rank == 0:
            log.warning(f"skipped step {step.number}: {reason}")


def _raise_if(reason: str | None, step: Step) -> None:
    if reason:
        raise Diverged(Divergence(reason, step.number, step.position))


class HealthCheck:
    """It keeps what it knows in the loop's state, so a continued run judges as an unbroken one does."""

    def __init__(self, state: LoopState, config: TrainerConfig, scales_loss: bool) -> None:
        self._state, self._config, self._scales_loss = state, config, scales_loss

    def judge(self, step: int, kind: str, loss: float, gradient_norm: float, ends_stage: bool) -> str | None:
        """Why the run has diverged by this step, if it has. Losses are compared among steps of one `kind`."""
        state, is_finite = self._state, math.isfinite(gradient_norm)
        state.bad_steps = 0 if is_finite else state.bad_steps + 1
        mean, count = state.loss_levels.get(kind, [loss, 0])
        if is_finite and loss <= self._bounds(mean, count)[0]:
            state.loss_levels[kind] = [mean + (loss - mean) / min(count + 1, _MEAN_OVER_STEPS), count + 1]
            state.healthy_step = step
            return None
        return self.judge_bad_step(step, kind, loss, ends_stage)

    def judge_bad_step(self, step: int, kind: str, loss: float, ends_stage: bool) -> str | None:
        state = self._state
        mean, count = state.loss_levels.get(kind, [loss, 0])
        (bound, wide), streak = self._bounds(mean, count), step - state.healthy_step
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

    def _bounds(self, mean: float, count: float) -> tuple[float, float]:
        """The one that holds after `count` steps, and the wide one of the first steps."""
        wide = self._bound(mean, _SETTLING_ALLOWANCE)
        return wide if count < _SETTLING_STEPS else self._bound(mean), wide

    def _bound(self, mean: float, allowance: float = 1) -> float:
        factor = self._config.spike_factor
        # The floor of 1 keeps the noise of a loss near 0 from counting.
        return math.inf if factor is None else mean + allowance * (factor - 1) * max(abs(mean), 1)
