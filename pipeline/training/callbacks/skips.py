"""The share of bad records among the latest, so that a week of good data cannot hide a store that has gone bad."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from datamodules.datamodule import Skip
from pipeline.runs.state import TrainingError
from pipeline.training.callbacks.base import StepCallback
from pipeline.training.lightning_module import VideoTextModule

log = logging.getLogger("vidlang")

_WINDOW_RECORDS = 1000
_FEWEST_RECORDS = 100
"""In fewer, a few bad ones could be chance."""
_TOO_MANY = "too many bad records"


class BadRecordLimit(StepCallback):
    """Names each record that was replaced. Past `max_skip_rate`, it stops the fit and then raises TrainingError."""

    def __init__(self, max_skip_rate: float = 0.2, on_skips: Callable[[int, list[Skip]], None] | None = None) -> None:
        """`on_skips` is told of a step's number and all ranks' bad records, in place of the warnings."""
        self._rate, self._on_skips, self._recent = max_skip_rate, on_skips, RecentSkips()

    def numbers_to_sum(self, module: Any) -> dict[str, float]:
        return {"bad_records": len(module.last_step.skips)}

    def on_step_end(self, trainer: Trainer, module: VideoTextModule) -> None:
        state, count = module.state, int(module.summed("bad_records"))
        self._recent.add(count, module.settings.plan.global_batch_size)
        if count:
            skips = [skip for some in module.cluster.gather(module.last_step.skips) for skip in some]
            state.skipped_records += count
            if self._on_skips:
                self._on_skips(state.step, skips)
            elif trainer.is_global_zero:
                log.warning("\n".join(f"replaced the record {skip.key}: {skip.reason}" for skip in skips))
        if self._recent.exceed(self._rate) and state.step < state.total_steps:
            module.stop(_TOO_MANY)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if _TOO_MANY in module.stop_reasons:
            key, where = ("trainer.", "skipped.jsonl") if self._on_skips else ("", "the warnings above")
            stops = "stops and saves" if trainer.checkpoint_callback else "stops"
            raise TrainingError(
                f"{self._recent} were bad, which is over {key}max_skip_rate {self._rate:g}. The run {stops} at step "
                f"{module.state.step}. See {where}, then mend the data or raise the rate"
            )


class RecentSkips:
    def __init__(self) -> None:
        self._steps: deque[tuple[int, int]] = deque()
        self._bad = self._tried = 0

    def add(self, bad: int, good: int) -> None:
        """One step's records."""
        self._steps.append((bad, bad + good))
        self._bad, self._tried = self._bad + bad, self._tried + bad + good
        while self._tried - self._steps[0][1] >= _WINDOW_RECORDS:
            bad, tried = self._steps.popleft()
            self._bad, self._tried = self._bad - bad, self._tried - tried

    def exceed(self, rate: float) -> bool:
        return self._bad > rate * max(self._tried, _FEWEST_RECORDS)

    def __str__(self) -> str:
        return f"{self._bad} of the last {self._tried} records"
