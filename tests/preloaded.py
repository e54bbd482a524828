"""Imported once by the fork server, so that each rank starts in a moment instead of importing for ten seconds."""

import gc

import wandb  # noqa: F401

import pipeline.models.univl.module
import pipeline.training.job
import pipeline.training.zero
import tests.ranks  # noqa: F401
from pipeline.devices import pick_device

pipeline.training.zero.import_deepspeed(pick_device("cpu"))
gc.freeze()
