"""Stopping all ranks after the same step."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from pipeline.distributed.signals import noting_signals, reclaim_sigterm
from pipeline.training.callbacks.base import StepCallback

SIGNAL = "signal"


class GracefulStop(StepCallback):
    """Ends the fit after a whole step, on every rank, when any rank gets SIGTERM, SIGUSR1, SIGHUP or Ctrl-C.

    It does the same for a `trainer.should_stop` that an earlier callback sets on one rank or within a step.
    """

    def __init__(self, signalled: Callable[[], bool] | None = None) -> None:
        """With `signalled`, the caller handles the signals, and that function says whether one has come."""
        self._outside, self._signalled, self._asked = signalled, False, False
        self._handlers = ExitStack()

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._signalled = self._asked = False
        if self._outside is None and stage == "fit":
            self._handlers.enter_context(noting_signals(self._note_signal))

    def on_sanity_check_start(self, trainer: Trainer, module: Any) -> None:
        reclaim_sigterm()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        reclaim_sigterm()

    def numbers_to_sum(self, module: Any) -> dict[str, float]:
        signalled = self._outside() if self._outside else self._signalled
        return {SIGNAL: signalled, "should_stop": self._asked or module.trainer.should_stop}

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._asked |= trainer.should_stop
        trainer.should_stop = module.is_between_steps and bool(module.summed("should_stop") or module.stop_reasons)
        if module.is_between_steps and module.summed(SIGNAL):
            module.stop(SIGNAL)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if module.is_between_steps:
            trainer.should_stop = bool(module.cluster.sum(trainer.should_stop)[0])
        else:
            self._asked, trainer.should_stop = self._asked or trainer.should_stop, False

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.on_validation_end(trainer, module)

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._handlers.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        # The Trainer is about to put back the handlers that it found, which are ours.
        trainer._signal_connector.teardown()
        self._handlers.close()

    def _note_signal(self) -> None:
        self._signalled = True
