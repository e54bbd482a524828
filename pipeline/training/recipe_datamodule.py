"""The DataModule that goes with a recipe's LightningModule."""

from typing import Any

from datamodules.datamodule import MicroBatch, MicroBatchLoader, VideoTextDataModule
from pipeline.training.assembly import StageSource, collators_by_step


class RecipeDataModule(VideoTextDataModule):
    """It serves what the Trainer's module needs next: its rank's share, its micro-batches and its place in the data."""

    def __init__(self, source: StageSource) -> None:
        recipe, config = source.recipe, source.recipe.trainer
        super().__init__(
            source.shards,
            collators_by_step(recipe, source.stage, source.model, source.reader, 0),
            recipe.plan(source.stage),
            steps=recipe.stage_steps().get(source.stage, 0),
            seed=config.seed,
            workers=config.workers,
            known_skips=source.known_skips,
            decode_deadline=config.decode_deadline,
            records_in_flight=config.records_in_flight,
            val_shards=source.validation.shards if source.validation else None,
            steps_per_epoch=source.steps_per_epoch,
        )
        self._source = source

    @property
    def _module(self) -> Any:
        return self.trainer and self.trainer.lightning_module

    def train_dataloader(self) -> MicroBatchLoader:
        if (module := self._module) is not None:
            source, settings, state = self._source, module.settings, module.state
            self._collator = collators_by_step(source.recipe, source.stage, source.model, source.reader, state.step)
            self._plan, self._first_position = settings.plan, state.position
            self._steps = max(0, settings.steps.stop - state.step)
            self._whole_steps = bool(settings.stage.global_negatives)
            self._pin_memory = module.cluster.device.type == "cuda"
        return super().train_dataloader()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, MicroBatch):
            self._module.begin_micro_batch(batch)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Under a Trainer, the records that whole steps have consumed."""
        return super().state_dict() if self._module is None else {"position": self._module.state.position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._module is None:
            super().load_state_dict({"step": 0, "micro_batch": 0} | state_dict)
        else:
            self._module.state.position = state_dict["position"]
