"""A model's loss on a few records, for timing it and for finding what it depends on."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.evaluation_data import read_records
from datamodules.shards.shardset import ShardSet
from datamodules.workers.loading import to_device
from pipeline.config.task import FineTuning, TaskConfig
from pipeline.core.devices import inferring
from pipeline.models.common.base import Network
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import open_reader
from pipeline.tasks.common.base import TaskBatch, TaskCollator
from pipeline.tasks.common.examples import Case, in_batches
from pipeline.tasks.common.matching import Matcher
from pipeline.tasks.registry import find_task

_TIMED_RECORDS, _TIMINGS = 32, 3


class Probe:
    """The loss is that of the task that the model was fine-tuned for, or else of retrieval as the model does it."""

    def __init__(self, model: SavedModel, shards: ShardSet) -> None:
        tuning = model.spec.task or FineTuning(TaskConfig("retrieval"), [], {})
        self._task = task = find_task(tuning.config.name)(model.spec, model.tokenizer, tuning)
        if tuning.config.name == "retrieval":
            task.trained = [Matcher(model.spec, task.downstream).method("auto")]
        self._shards, reader = shards, open_reader(model.spec, shards, tuning.config.modality)
        self._collator = TaskCollator(task, task.viewer(reader))

    def batches(self, records: int, size: int, workers: int = 0) -> Iterator[TaskBatch]:
        def read(number: int, stored: Any) -> list[Case]:
            return [self._collator.sample(stored, np.random.default_rng(number))]

        with closing(read_records(self._shards, read, self._shards.spread(records), workers)) as items:
            cases = [case for case in items if isinstance(case, Case)]
        if len(cases) < 2:
            raise UserError(f"{self._shards.location} has fewer than two records with {self._task.needs}; give it more")
        return (self._task.collate(some, 1) for some in in_batches(cases, size))

    def loss(self, network: Network, batch: TaskBatch) -> Tensor:
        output = self._task.losses(network, to_device(batch, network.device), self._task.trained)
        pooled = [self._task.contrast(name, *(e[None] for e in sides)) for name, sides in output.embeddings.items()]  # type: ignore[attr-defined]
        return torch.cat([*output.by_group.values(), *pooled]).sum()


def examples_per_second(model: SavedModel, network: Network, shards: ShardSet) -> float | None:
    """The fastest of a few forward passes, with no reading and no cached text. None if the model has no such loss."""
    with suppress(UserError), inferring(network.device):
        probe, seconds = Probe(model, shards), []
        (batch,) = probe.batches(_TIMED_RECORDS, _TIMED_RECORDS)
        if network.towers is not None:
            network.towers.caches_texts = False
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            probe.loss(network, batch).item()
            seconds.append(time.perf_counter() - start)
        return min(len(shards), _TIMED_RECORDS) / min(seconds)
    return None
