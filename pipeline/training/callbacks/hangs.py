"""Ending a job that hangs."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from pipeline.distributed.cluster import outlast_suspension
from pipeline.distributed.watchdog import Watchdog
from pipeline.training.callbacks.base import StepCallback


class HangWatchdog(StepCallback):
    """Ends a rank that makes no progress for `timeout_seconds`, with its stacks and what it was waiting for."""

    def __init__(self, timeout_seconds: float = 1800, watchdog: Watchdog | None = None) -> None:
        """A `watchdog` that is given is watching already, and goes on after the fit."""
        self._timeout_seconds, self._given, self._watchdog = timeout_seconds, watchdog, watchdog
        self._watching = ExitStack()

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if self._given is None:
            self._watchdog = Watchdog(self._timeout_seconds)
            self._watching.enter_context(self._watchdog.watching(take_signals=False))
        outlast_suspension()

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        outlast_suspension()  # Also the groups that the strategy has just made.

    def on_progress(self, next_within_seconds: float) -> None:
        assert self._watchdog is not None
        self._watchdog.feed(next_within_seconds)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.on_progress(0)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        assert self._watchdog is not None
        self._watchdog.has_trained = True

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.on_progress(0)

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._watching.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._watching.close()
