"""Each objective's accuracy and chance level, and a warning if it never leaves that level."""

from __future__ import annotations

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from pipeline.core.chance import COLUMNS, readable
from pipeline.training.callbacks.base import StepCallback
from pipeline.training.lightning_module import VideoTextModule

log = logging.getLogger("vidlang")

_JUDGED_STEPS, _FEWEST_STEPS = 300, 50
"""An objective is judged on this many steps after the warm-up, or at the end of a shorter stage on at least so many."""
_FEWEST_READINGS = 8
_LEAST_LOSS_MARGIN = 0.01


class ChanceMonitor(StepCallback):
    """Logs `chance/`, `accuracy/` and `chance_accuracy/` for each objective, every `log_every_n_steps`."""

    def __init__(self, on_warning: Callable[[str], None] | None = None) -> None:
        self._on_warning = on_warning

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._leads: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        self._warned: set[str] = set()
        self._latest: tuple[int, dict[str, float]] = (module.state.step, {})

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        every, step = vars(trainer)["log_every_n_steps"], module.current_step
        module.tallies = bool(every) and (step % every == 0 or step == module.settings.steps.stop)

    def on_step_end(self, trainer: Trainer, module: VideoTextModule) -> None:
        if not module.tallies:
            return
        step, figures = module.last_step, dict[str, float]()
        sums = module.cluster.sum(*step.own_losses, *module.step_figures.flatten().tolist())
        for number, name in enumerate(step.weights):
            found = readable(sums[len(step.weights) + number * COLUMNS :][:COLUMNS])
            figures |= {f"{kind}/{name}": value for kind, value in found.items()}
            if found and math.isfinite(sums[number]):
                self._judge(module, name, lead_over_chance(sums[number], found))
        self._latest = step.number, figures
        module.report(figures)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        module.tallies = False

    def figures(self, module: VideoTextModule) -> dict[str, float]:
        """Of the step just taken, if it was one to log."""
        return self._latest[1] if self._latest[0] == module.state.step else {}

    def _judge(self, module: VideoTextModule, name: str, lead: float) -> None:
        steps, step, leads = module.settings.steps, module.state.step, self._leads[name]
        if name in self._warned or step <= steps.start + module.settings.stage.warmup * len(steps):
            return
        leads.append((step, lead))
        span = step - leads[0][0]
        if len(leads) < _FEWEST_READINGS or span < (_FEWEST_STEPS if step == steps.stop else _JUDGED_STEPS):
            return
        values = [value for _, value in leads]
        del leads[: len(leads) // 2]
        if statistics.fmean(values) <= 2 * statistics.stdev(values) / len(values) ** 0.5:
            self._warned.add(name)
            message = (
                f"the objective {name} has done no better than chance in steps {step - span} to {step}. If it matches "
                "texts with clips, add a stage that trains state_nce first; otherwise check its inputs with "
                "`vidlang preview`, and its weight"
            )
            if module.cluster.rank == 0:
                log.warning(message)
            if self._on_warning:
                self._on_warning(message)


def lead_over_chance(loss: float, figures: dict[str, float]) -> float:
    """In accuracy or, for a loss that has no right answer, as a share of its chance level."""
    if "accuracy" in figures:
        return figures["accuracy"] - figures["chance_accuracy"]
    return 1 - _LEAST_LOSS_MARGIN - loss / figures["chance"]
