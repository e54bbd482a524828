"""The host's time to issue a step of each paper recipe, against the time that an H100 at 40% MFU needs for it.

It is `train` itself, with default settings, as rank 0 of 8 on the CUDA lane, where kernels do nothing.
"""

import cProfile
import logging
import os
import pstats
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import pipeline
from benchmarks.model_steps import AUTHORS_FEATURES, paper_sized_model
from benchmarks.setting import markdown
from datamodules import datamodule as training_data
from pipeline.measuring.synthetic_shards import write_synthetic_shards
from pipeline.models.common.registry import find_architecture
from pipeline.training.performance.trials import bytes_of
from tests import cuda_lane
from tests.cuda_lane.steps import Step, WatchSteps

RANKS, BUDGETED_FLOPS_A_SECOND = 8, 0.40 * 989e12
_WARM_STEPS, _TIMED_STEPS, _MOST_STEPS = 5, 40, 300
_MOST_READY_BYTES = 2**30
_PHASES = ("forward", "backward", "update", "loop")


def measure(models: Sequence[str], profile: bool = False) -> dict[str, Any]:
    """A model's `host_over_budget` is that of its worst stage."""
    rows: list[dict[str, Any]] = []
    for model in models:
        for stage in pipeline.load_recipe(f"{model}/paper").stage_steps():
            print(f"measuring {model}, stage {stage}", file=sys.stderr)
            rows.append(cuda_lane.run(partial(measure_stage, model, stage, profile), devices=RANKS))
    worst = {model: max(row["host_over_budget"] for row in rows if row["model"] == model) for model in models}
    return {"host_over_budget": worst, "stages": rows}


def table(figures: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        return [
            f"{row['model']}, {row['stage']}",
            f"{row['records']:g} in {row['micro_batches']}",
            *(f"{1000 * row[key]:.1f}" for key in ("budget_seconds", "host_seconds")),
            f"{row['host_over_budget']:.2f}",
            f"{row['launches']:.0f} ({row['replays']:.0f})",
            " + ".join(f"{1000 * row['phase_seconds'][phase]:.1f}" for phase in _PHASES),
        ]

    header = ["Paper recipe and stage", "Records in micro-batches", "Budget, ms", "Host, ms", "Host over budget"]
    rate = statistics.median(row["small_operators_a_second"] for row in figures["stages"])
    body = markdown([*header, "Launches (graphs)", " + ".join(_PHASES).capitalize()], map(cells, figures["stages"]))
    return f"{body}\n\nA bare loop issues {rate:,.0f} small operators a second."


class _Enough(Exception):
    pass


class _UntilSteady(WatchSteps):
    """A run captures each of its few shapes once, so steps that capture one are not counted."""

    @property
    def steady(self) -> list[Step]:
        return [step for step in self.steps[_WARM_STEPS:] if not step.counts.captures]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        super().on_train_start(trainer, module)
        module.logs_steps = False  # As in a run that is given no callback.

    def on_train_batch_end(self, *arguments: Any) -> None:
        super().on_train_batch_end(*arguments)
        if len(self.steady) >= _TIMED_STEPS or len(self.steps) >= _MOST_STEPS:
            raise _Enough


def measure_stage(model: str, stage: str, profile: bool = False) -> dict[str, Any]:
    """In a lane process."""
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    logging.basicConfig(level=logging.WARNING)
    others = {f"stages.{name}.steps": 0 for name in pipeline.load_recipe(f"{model}/paper").stages if name != stage}
    overrides = {"model.text_weights": None, "trainer.workers": 0, "wandb.mode": "offline"}
    overrides |= others | AUTHORS_FEATURES.get(model, {})
    recipe, watch, profiler = pipeline.load_recipe(f"{model}/paper", overrides), _UntilSteady(), cProfile.Profile()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shards = write_synthetic_shards(recipe, folder)
        cuda_lane.pose_as_first_rank(RANKS)
        stack.enter_context(patch("pipeline.jobs.job.new_model", paper_sized_model))
        loading = partial(_off_the_clock, training_data.load_in_order, watch, profiler if profile else None)
        stack.enter_context(patch.object(training_data, "load_in_order", loading))
        if (architecture := find_architecture(model)).reads_pixels:
            stack.enter_context(_decoding_once(architecture.collator_class))
        with suppress(_Enough):
            pipeline.train(f"{model}/paper", shards, folder / "run", overrides, callbacks=[watch])
    if profile:
        pstats.Stats(profiler, stream=sys.stderr).sort_stats("tottime").print_stats(30)
    steps = watch.steady
    phases = {phase: statistics.fmean(step.seconds[phase] for step in steps) for phase in _PHASES}
    budget = statistics.fmean(step.flops for step in steps) / BUDGETED_FLOPS_A_SECOND
    return {
        "model": model,
        "stage": stage,
        "records": recipe.stages[stage].global_batch_size / RANKS,
        "micro_batches": steps[0].micro_batches,
        "budget_seconds": budget,
        "host_seconds": sum(phases.values()),
        "host_over_budget": sum(phases.values()) / budget,
        "phase_seconds": phases,
        "launches": statistics.fmean(step.counts.launches for step in steps),
        "replays": statistics.fmean(step.counts.replays for step in steps),
        "waits": statistics.median(step.counts.waits for step in steps),
        "steps_that_captured": sum(step.counts.captures > 0 for step in watch.steps),
        "compilations_after_warm_up": sum(step.compilations for step in watch.steps[_WARM_STEPS:]),
        "small_operators_a_second": _small_operators_a_second(),
    }


def _off_the_clock(load: Any, watch: WatchSteps, profiler: cProfile.Profile | None, *arguments: Any) -> Iterator[Any]:
    """In a job, other processes make the batches. Here many are made at once, so that few steps find cold caches."""
    micro_batches = load(*arguments)
    while True:
        with watch.clock_stopped():
            if profiler:
                profiler.disable()
            ready: deque[Any] = deque()
            for one in micro_batches:
                ready.append(one.pin_memory())
                if len(ready) == _TIMED_STEPS or len(ready) * bytes_of(one.batch) > _MOST_READY_BYTES:
                    break
        if not ready:
            return
        while ready:
            if profiler and len(watch.steps) >= _WARM_STEPS:
                profiler.enable()
            yield ready.popleft()


def _decoding_once(collator_class: Any) -> Any:
    samples: dict[str, Any] = {}

    def sample(self: Any, stored: Any, rng: Any, decode: Any = collator_class.sample) -> Any:
        if stored.key not in samples:
            samples[stored.key] = decode(self, stored, rng)
        return samples[stored.key]

    return patch.object(collator_class, "sample", sample)


def _small_operators_a_second(operators: int = 20_000) -> float:
    small, start = torch.ones(8, device="cuda"), time.perf_counter()
    for _ in range(operators):
        small = small + small
    return operators / (time.perf_counter() - start)
