"""Imported once by the fork server, so that each rank starts in a moment instead of importing for ten seconds."""

import gc

import wandb  # noqa: F401

import pipeline.jobs.job
import pipeline.models.univl.architecture
import pipeline.training.parallelism.zero
import tests.ranks  # noqa: F401
from pipeline.core.devices import pick_device

pipeline.training.parallelism.zero.import_deepspeed(pick_device("cpu"))
gc.freeze()
