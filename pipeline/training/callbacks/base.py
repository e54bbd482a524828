"""What our callbacks share: they act once a step, where Lightning's hooks come once a micro-batch."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from pipeline.training.lightning_module import VideoTextModule
from pipeline.training.step import StepHooks


class StepCallback(StepHooks, Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if module.is_between_steps:
            self.on_step_end(trainer, module)

    def on_step_end(self, trainer: Trainer, module: VideoTextModule) -> None:
        """`module.last_step` has just been taken."""
