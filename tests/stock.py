"""Fits under a Trainer that has nothing of ours but the module and its DataModule."""

import csv
import os
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import lightning as L
from lightning.pytorch.loggers import CSVLogger

import pipeline
from tests.support import TOY

_OF_A_JOB = ("trainer.log_every", "wandb.mode")
# Six steps make an epoch of the toy features, and three micro-batches a step on one rank.
ONE_STAGE = {"stages.joint.steps": 0, "trainer.steps": 14, "stages.all.groups_per_micro_batch": 2}


@dataclass
class Fit:
    """Calling it trains, so it is also a case for `tests.ranks.launch`."""

    shards: Path
    out: Path
    callbacks: list = field(default_factory=list)
    overrides: dict = field(default_factory=lambda: TOY | ONE_STAGE)
    recipe: str = "univl/tiny"
    trainer: dict = field(default_factory=dict)
    module: dict = field(default_factory=dict)
    ckpt_path: Path | None = None

    def new_module(self):
        overrides = {key: value for key, value in self.overrides.items() if key not in _OF_A_JOB}
        return pipeline.from_recipe(self.recipe, self.shards, overrides, **self.module)

    def new_trainer(self):
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        usual = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "max_epochs": -1}
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
        logger = CSVLogger(self.out, name="", version="")
        return L.Trainer(logger=logger, callbacks=self.callbacks, **usual | quiet | self.trainer)

    def __call__(self):
        module, trainer = self.new_module(), self.new_trainer()
        with patch.dict(os.environ):  # Lightning deletes WORLD_SIZE afterwards, which the next case needs.
            trainer.fit(module, datamodule=module.datamodule(), ckpt_path=self.ckpt_path)
        assert trainer.world_size == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return trainer


def logged(folder, name="loss"):
    """By the number of the step, which Lightning's loggers count from 0."""
    with (Path(folder) / "metrics.csv").open() as file:
        return {int(row["step"]) + 1: float(row[name]) for row in csv.DictReader(file) if row.get(name)}


def after(step, values):
    later = {number: value for number, value in values.items() if number > step}
    assert later
    return later
