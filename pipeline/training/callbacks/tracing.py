"""A profiler trace of a few steps, for Perfetto or Chrome's viewer."""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from pipeline.runs.state import LoopState

log = logging.getLogger("vidlang")

TRACED_STEPS = 3


class Tracer(Callback):
    """From `first_step`, counted from 1. The end of a stage or of the job cuts the trace short."""

    def __init__(self, state: LoopState, first_step: int, folder: Path) -> None:
        self._state, self._first_step = state, first_step
        self._path = folder / f"trace-step-{first_step}.json.gz"
        self._profile: torch.profiler.profile | None = None

    def on_train_batch_start(self, *_: Any) -> None:
        if self._profile is None and self._state.step + 1 == self._first_step:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def on_train_batch_end(self, *_: Any) -> None:
        if self._state.step + 1 >= self._first_step + TRACED_STEPS:
            self._finish()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._finish()

    def on_exception(self, *_: Any) -> None:
        self._finish()

    def _finish(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            profile.export_chrome_trace(str(self._path))
            log.info(f"wrote a profiler trace to {self._path}")
