"""Trying a stage out on one rank, with a spare network and no collective, so that any of it may fail safely."""

from __future__ import annotations

import gc
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamodules.batches.batching import BatchPlan
from datamodules.core.lazy import lazy
from datamodules.datamodule import BatchCollator, VideoTextDataModule
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.workers.loading import tensors_of, to_device
from pipeline.config.schema import Recipe
from pipeline.core.devices import DTYPES, Precision
from pipeline.layers.runtime.stacks import Layer
from pipeline.models.common.base import Network
from pipeline.training.performance.bare_loop import BareLoop, seconds_of
from pipeline.training.performance.fast_path import FastPath
from pipeline.training.performance.self_check import Results, check_on_a_small_stack, error_beyond_rounding, results_of

HEADROOM = 0.15
"""The share of a GPU's memory that is left for larger batches, communication and validation."""
MOST_BATCH_BYTES = 2**29
"""Every loader worker keeps a few passes in the host's memory."""
_DISTINCT_RECORDS, _CHECKED_RECORDS, _TIMED_PASSES = 64, 4, 3
_OPTIMISER_BYTES = 12
"""For each trained parameter: two moments, and a bucket or a master copy."""


@dataclass
class Trials:
    recipe: Recipe
    stage: str
    new_network: Callable[[], Network]
    collator_for: Callable[[Collection[str]], BatchCollator[Any, Any]]
    shards: ShardSet
    device: torch.device
    precision: Precision
    world_size: int = 1

    @lazy
    def network(self) -> Network:
        return self.new_network().to(self.device)

    def disagreement(self, path: FastPath) -> tuple[float, str]:
        """`error_beyond_rounding` on real records, with dropout on, or else on a small stack."""
        if self._references is None:
            return check_on_a_small_stack(path, self.device, self.precision)
        (other, batch), plain, exact = self._references
        loop = self._loop(path)
        self._results(loop, other, 1)  # So that a graph is judged on a batch that it was not captured with.
        return error_beyond_rounding(self._results(loop, batch, 0), plain, exact)

    def largest_micro_batch(self, path: FastPath, most: int) -> int:
        """The groups in a pass that take `most` groups in the fewest passes that fit. 0 if not even one fits."""
        settings = self.recipe.stages[self.stage]
        group_bytes = max(bytes_of(self._batch(weights, 1, settings.group_size)) for weights in settings.each_task)
        even = {-(-most // passes) for passes in range(1, most + 1)}
        sizes = sorted(size for size in even if size == 1 or size * group_bytes <= MOST_BATCH_BYTES)
        # The largest goes first, also because kernels are tuned for the sizes that they first meet.
        fits, fails, tried = -1, len(sizes), len(sizes) - 1
        while fails - fits > 1:
            fits, fails = (tried, fails) if self.fits(path, sizes[tried]) else (fits, tried)
            tried = (fits + fails) // 2
        return sizes[fits] if fits >= 0 else 0

    def fits(self, path: FastPath, groups: int) -> bool:
        """Whether a pass of each task leaves room for the optimiser, and the headroom."""
        settings, sharing = self.recipe.stages[self.stage], self.world_size if self._is_sharded else 1
        with self._unless_memory_runs_out():
            loop = self._loop(path)
            trained = sum(parameter.numel() for parameter in self.network.parameters() if parameter.requires_grad)
            spare = HEADROOM * torch.cuda.get_device_properties(self.device).total_memory
            reserved = int(spare + _OPTIMISER_BYTES * trained / sharing)
            held: list[Any] = [torch.empty(reserved, dtype=torch.uint8, device=self.device)]
            # A second shape is warmed up beside the memory that the first one's graphs keep, as in a real run.
            sizes = dict.fromkeys([groups, max(1, groups * 7 // 8)] if path.cuda_graphs else [groups])
            for size, weights in itertools.product(sizes, settings.each_task):
                held[1:] = [to_device(self._batch(weights, size, settings.group_size), self.device)]
                loop.accumulate(held[1], weights)
            return True
        return False

    def micro_batch_seconds(self, path: FastPath, groups: int) -> float:
        """After a warm-up, on the same batches for every path."""
        settings, loop = self.recipe.stages[self.stage], self._loop(path)
        tasks = [settings.weights_at(self.recipe.trainer.seed, step) for step in range(_TIMED_PASSES)]
        passes = [(to_device(self._batch(one, groups, settings.group_size), self.device), one) for one in tasks]
        for one in {tuple(weights): (batch, weights) for batch, weights in passes}.values():
            loop.accumulate(*one)
        return statistics.fmean(seconds_of(self.device, loop.accumulate, *one) for one in passes)

    def close(self) -> None:
        for name in ("network", "_references"):
            vars(self).pop(name, None)
        release_memory()

    @property
    def _is_sharded(self) -> bool:
        return self.recipe.trainer.strategy != "ddp"

    def _loop(self, path: FastPath) -> BareLoop:
        if self._is_sharded:  # Those strategies give a layer its weights in the step's precision.
            for layer in self.network.modules():
                if isinstance(layer, Layer):
                    layer.to(DTYPES[self.precision])
        return BareLoop(self.network, self.recipe.stages[self.stage], self.recipe.optimizer, self.precision, path)

    @lazy
    def _references(self) -> tuple[list[Any], Results, Results] | None:
        """Two batches, and the plain path's results for the second. None if those do not fit, or are not finite."""
        settings = self.recipe.stages[self.stage]
        if self.recipe.model.attention_dropout:
            return None  # No two shapes drop the same attention weights.
        with self._unless_memory_runs_out():
            size = min(settings.group_size, _CHECKED_RECORDS)
            batches = [to_device(self._batch(settings.weights, 1, size, first), self.device) for first in (size, 0)]
            loop = BareLoop(self.network.float(), settings, self.recipe.optimizer, "fp32")
            exact = self._results(loop, batches[1], 0)
            plain = self._results(self._loop(FastPath()), batches[1], 0)
            if math.isfinite(torch.stack([tensor.norm() for tensor in plain.values()]).sum().item()):
                return batches, plain, exact
        return None

    def _results(self, loop: BareLoop, batch: Any, seed: int) -> Results:
        size = min(loop.stage.group_size, _CHECKED_RECORDS)
        return results_of(self.network, lambda: loop.forward(batch, loop.stage.weights, size), seed)

    def _batch(self, weights: Mapping[str, float], groups: int, size: int, first: int = 0) -> Any:
        """A large one repeats its groups, which costs the device the same and spares decoding them."""
        trainer, distinct = self.recipe.trainer, min(groups, -(-_DISTINCT_RECORDS // size))
        data = VideoTextDataModule(
            self.shards,
            _Repeating(self.collator_for(weights), groups),
            BatchPlan(distinct * size, size, distinct),
            steps=1,
            seed=trainer.seed,
            first_position=first,
            workers=min(1, trainer.workers),
            decode_deadline=trainer.decode_deadline,
            records_in_flight=trainer.records_in_flight,
        )
        with closing(data.train_dataloader()) as loader:
            return next(iter(loader)).batch

    @contextmanager
    def _unless_memory_runs_out(self) -> Iterator[None]:
        release_memory()
        try:
            yield
        except RuntimeError as error:
            # The compiler and the libraries under torch wrap it in errors of their own.
            if not any(words in str(error) for words in ("out of memory", "ALLOC_FAILED")):
                raise


@dataclass(frozen=True)
class _Repeating:
    collator: BatchCollator[Any, Any]
    groups: int

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Any:
        return self.collator.sample(stored, rng)

    def collate(self, groups: list[list[Any]]) -> Any:
        return self.collator.collate([groups[number % len(groups)] for number in range(self.groups)])


def release_memory() -> None:
    gc.collect()  # A failed pass's tensors are held by its traceback.
    torch.cuda.empty_cache()


def bytes_of(batch: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(batch))
