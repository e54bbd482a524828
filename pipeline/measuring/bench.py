"""`bench`: how fast a recipe's loader and its model each run here, and which of them would hold training back."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch

from datamodules.batches.batching import BatchPlan
from datamodules.batches.clip_readers import ClipReader
from datamodules.core.errors import UserError
from datamodules.core.renaming import alias_of
from datamodules.datamodule import MicroBatch, VideoTextDataModule
from datamodules.shards.shardset import ShardSet
from datamodules.workers.loading import to_device
from pipeline.config.schema import Recipe
from pipeline.core.devices import keep_freed_memory, peak_flops, pick_device
from pipeline.distributed.cluster import Cluster
from pipeline.hub.exporting import Location
from pipeline.measuring import memory
from pipeline.measuring.synthetic_shards import write_synthetic_shards
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import open_reader, source_of
from pipeline.training.assembly import collators_by_step, trainable_network, training_precision, trials_for
from pipeline.training.performance.bare_loop import BareLoop, seconds_of
from pipeline.training.performance.choosing import Chooser
from pipeline.training.performance.fast_path import Offer
from pipeline.training.starting import first_model, recipe_for

log = logging.getLogger("vidlang")

_ENDLESS = 10**9
_MOST_MICRO_BATCHES = 200
_WARM_MICRO_BATCHES = {"cpu": 1, "cuda": 20}
"""A GPU captures a graph for each of the common shapes in these."""
_BATCHES_AHEAD = 2
"""Of each worker, as torch's loader keeps them. They were made before the clock started."""


@dataclass(frozen=True)
class StageBench:
    """The rates are those of one rank. The model's leaves out communication."""

    stage: str
    loader_records_per_second: float
    model_records_per_second: float
    limited_by: Literal["loader", "model"]
    workers_to_keep_up: int
    tokens_per_second: float
    mfu: float | None
    """None if no FLOPs were counted, as for a fine-tuned model that has no layers of ours."""
    step_seconds: float
    peak_memory_bytes: int
    groups_per_micro_batch: int
    largest_groups_per_micro_batch: int
    """No more than a rank has in a step. Found by trial on a GPU, and estimated on a CPU."""
    groups_per_pass = alias_of("groups_per_micro_batch")
    largest_groups_per_pass = alias_of("largest_groups_per_micro_batch")


@dataclass(frozen=True)
class BenchReport:
    device: str
    precision: str
    data: str
    workers: int
    ranks: int
    stages: list[StageBench]


def bench(
    recipe: Location,
    shards: Location | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    init: Location | None = None,
    ranks: int = 1,
    seconds: float = 10.0,
) -> BenchReport:
    """Time one of `ranks` ranks, for about `seconds` on each side of each stage. Without `shards`, it draws some."""
    if not 0 < seconds < float("inf"):
        raise UserError(f"--seconds is {seconds}; give a time above zero")
    resolved = recipe_for(recipe, overrides, init, None)
    if shards is None and (init or resolved.task):
        raise UserError("a saved model or a task needs its own kind of data; name it with --shards")
    plans = {stage: resolved.plan(stage, ranks) for stage in resolved.stage_steps()}
    device = pick_device(resolved.trainer.accelerator)
    keep_freed_memory(device)
    with ExitStack() as stack:
        location = shards or write_synthetic_shards(resolved, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        opened = ShardSet(location)
        model = first_model(resolved, opened, init)
        find_architecture(resolved.architecture).check_shards(resolved, opened)
        reader = open_reader(model.spec, opened)
        stages = [_Rig(resolved, name, model, opened, reader, device).measure(plans[name], seconds) for name in plans]
    return BenchReport(
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
        training_precision(resolved.trainer, device),
        f"{source_of(reader)} from {shards or 'synthetic shards'}",
        resolved.trainer.workers,
        ranks,
        stages,
    )


@dataclass(frozen=True)
class _Rig:
    recipe: Recipe
    stage: str
    model: SavedModel
    shards: ShardSet
    reader: ClipReader
    device: torch.device

    def measure(self, plan: BatchPlan, seconds: float) -> StageBench:
        recipe, device, settings = self.recipe, self.device, self.recipe.stages[self.stage]
        log.info(f"timing stage {self.stage}")
        precision, groups = training_precision(recipe.trainer, device), -(-plan.groups // plan.world_size)
        network = trainable_network(self.model, recipe, self.stage)
        trials = trials_for(self.model, recipe, self.stage, self.shards, self.reader, device, plan.world_size)
        # On a CPU, a stage of no steps: `bench` is too short to try compiling unless it is asked to.
        choice = Chooser(trials, Offer.of(network, recipe, device, precision), Cluster(device)).choose(steps=0)
        log.info("\n".join([f"{precision} with {choice.path}", *choice.describe()]))
        plan = replace(plan, groups_per_micro_batch=choice.groups_per_micro_batch)
        loader_rate = self._loader_rate(plan, seconds)
        if device.type == "cuda":
            with closing(trials):
                largest = trials.largest_micro_batch(choice.path, groups)
            torch.cuda.reset_peak_memory_stats(device)
        loop = BareLoop(network.to(device), settings, recipe.optimizer, precision, choice.path)
        if device.type == "cpu":
            largest = memory.largest_by_estimate(
                network, lambda size: loop.forward(*self._micro_batch_of(size)), groups
            )
        asked = -(-groups // plan.micro_batches)
        if largest < asked and (device.type == "cpu" or settings.groups_per_micro_batch):
            remedy = f"--stages.{self.stage}.groups_per_micro_batch {largest}"
            remedy = remedy if largest else "--trainer.activation_checkpointing true, or a smaller group_size"
            raise UserError(f"a micro-batch of {asked} groups does not fit in memory here with a margin; use {remedy}")

        totals = self._run_model(loop, plan, seconds)
        records = groups * plan.group_size
        step_seconds = (totals["seconds"] * records / totals["records"]) + totals["update"] / totals["micro_batches"]
        model_rate, workers = records / step_seconds, max(1, recipe.trainer.workers)
        return StageBench(
            stage=self.stage,
            loader_records_per_second=loader_rate,
            model_records_per_second=model_rate,
            limited_by="loader" if loader_rate < model_rate else "model",
            workers_to_keep_up=int(-(-model_rate * workers // loader_rate)),
            tokens_per_second=totals["tokens"] / totals["records"] * model_rate,
            mfu=totals["flops"] / totals["records"] * model_rate / peak_flops(device, precision) or None,
            step_seconds=step_seconds,
            peak_memory_bytes=memory.peak_bytes(device),
            groups_per_micro_batch=asked,
            largest_groups_per_micro_batch=largest,
        )

    def _loader_rate(self, plan: BatchPlan, seconds: float) -> float:
        workers = self.recipe.trainer.workers
        with closing(self._micro_batches(plan, workers)) as micro_batches:
            for _ in islice(micro_batches, 1 + _BATCHES_AHEAD * workers):
                pass
            start, records = time.perf_counter(), 0
            for number, (one, _) in enumerate(micro_batches, 1):
                records += len(one.keys)
                if time.perf_counter() - start >= seconds and number % max(1, workers) == 0:
                    break
            return records / (time.perf_counter() - start)

    def _run_model(self, loop: BareLoop, plan: BatchPlan, seconds: float) -> dict[str, float]:
        """Sums over timed micro-batches. Each is a step of its own, to show the mix of tasks that a recipe samples."""
        totals = dict.fromkeys(["micro_batches", "records", "tokens", "flops", "seconds", "update"], 0.0)
        size = -(-plan.groups // (plan.world_size * plan.micro_batches))
        with closing(self._micro_batches(BatchPlan(size * plan.group_size, plan.group_size, size), 0)) as micro_batches:
            for number, (one, weights) in enumerate(islice(micro_batches, _MOST_MICRO_BATCHES)):
                batch = to_device(one.batch, self.device)
                loop.execution.flops = 0 if loop.network.task else None
                spent = seconds_of(self.device, loop.accumulate, batch, weights)
                counted = loop.execution.flops or 0
                if plan.micro_batches > 1 and not weights.keys().isdisjoint(loop.stage.global_negatives):
                    spent += seconds_of(self.device, torch.no_grad()(loop.forward), batch, weights)  # Caching.
                update, work = seconds_of(self.device, loop.update), loop.network.total_work(one.batch, weights)
                if number >= _WARM_MICRO_BATCHES[self.device.type]:
                    for name, value in zip(
                        totals, (1, len(one.keys), work.tokens, work.flops or counted, spent, update), strict=True
                    ):
                        totals[name] += value
                if totals["seconds"] + totals["update"] >= seconds:
                    break
        return totals

    def _micro_batch_of(self, groups: int) -> tuple[Any, dict[str, float]]:
        """With every objective at once, which no step that draws a task exceeds."""
        settings = self.recipe.stages[self.stage]
        whole = replace(self.recipe, stages={self.stage: replace(settings, objectives=settings.weights, tasks={})})
        plan = BatchPlan(groups * settings.group_size, settings.group_size, groups)
        with closing(replace(self, recipe=whole)._micro_batches(plan, 0)) as micro_batches:
            one, weights = next(micro_batches)
        return to_device(one.batch, self.device), weights

    def _micro_batches(
        self, plan: BatchPlan, workers: int
    ) -> Generator[tuple[MicroBatch[Any], dict[str, float]], None, None]:
        trainer, settings = self.recipe.trainer, self.recipe.stages[self.stage]
        data = VideoTextDataModule(
            self.shards,
            collators_by_step(self.recipe, self.stage, self.model, self.reader, 0),
            plan,
            steps=_ENDLESS,
            seed=trainer.seed,
            workers=workers,
            pin_memory=self.device.type == "cuda",
            decode_deadline=trainer.decode_deadline,
            records_in_flight=trainer.records_in_flight,
        )
        with closing(data.train_dataloader()) as loader:
            for number, one in enumerate(loader):
                yield one, settings.weights_at(trainer.seed, number // plan.micro_batches)
