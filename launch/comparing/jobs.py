"""A plan as `vidlang` commands. What has been done is read from the files that they leave, and from nowhere else."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from datamodules.core.files import publish
from datamodules.shards.shardset import ShardSet
from launch.comparing.plan import Entry, Plan, Training, Trial
from pipeline.core.naming import CONFIG_NAME, RESULT_NAME, TOKENIZER_NAME, WEIGHTS_NAME

_FINISHED_NAME, _FAILURE_NAME = "finished.txt", "failure.txt"
_LEAST_POINTS = 20
"""In a loss curve, if the run is long enough."""


@dataclass(frozen=True)
class Step:
    """One command."""

    title: str
    arguments: list[str]
    folder: Path
    digest: str
    """Of all that decides its result. After a change `train` runs again, and either accepts it or says why not."""
    after: Step | None

    @property
    def trains(self) -> bool:
        return self.arguments[0] == "train"

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def finished(self) -> bool:
        if self.trains:
            return _text(self.folder / _FINISHED_NAME) == self.digest
        return (self.folder / (RESULT_NAME if self.arguments[0] == "evaluate" else CONFIG_NAME)).exists()

    @property
    def failure(self) -> str | None:
        """Its own, or that of a step that it needs."""
        if self.finished:
            return None
        return (self.after and self.after.failure) or _text(self.folder / _FAILURE_NAME)

    def note_start(self) -> None:
        if self.arguments[0] == "initialise":  # It would refuse the half of an export that a kill left.
            for name in (WEIGHTS_NAME, TOKENIZER_NAME):
                (self.folder / name).unlink(missing_ok=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.forget_failure()

    def forget_failure(self) -> None:
        (self.folder / _FAILURE_NAME).unlink(missing_ok=True)

    def note_end(self, failure: str | None) -> None:
        if failure:
            publish(self.folder / _FAILURE_NAME, f"{self.title} failed: {failure}")
        elif self.trains:
            publish(self.folder / _FINISHED_NAME, self.digest)


@dataclass(frozen=True)
class Job:
    """One model with one seed."""

    entry: Entry
    seed: int
    folder: Path
    pretraining: Step | None
    scorings: dict[str, Step]
    tuned_on: dict[str, dict[str, int]]
    """For each task, the size of the set that it is fine-tuned on."""

    @property
    def name(self) -> str:
        return f"{self.entry.name}/seed-{self.seed}"

    @property
    def steps(self) -> list[Step]:
        steps = [step for scoring in self.scorings.values() for step in (self.tuning(scoring), scoring)]
        return [step for step in (self.pretraining, *steps) if step]

    def tuning(self, scoring: Step) -> Step | None:
        return None if scoring.after is self.pretraining else scoring.after

    def next_step(self) -> Step | None:
        return next((step for step in self.steps if not (step.finished or step.failure)), None)


def jobs_of(plan: Plan, out: Path) -> list[Job]:
    """Every model's first seed comes before any second one, so that the table fills early."""
    opened = cache(ShardSet)
    jobs = [_Layout(plan, out, entry, seed, opened).job() for entry in plan.entries for seed in entry.seeds]
    return sorted(jobs, key=lambda job: job.entry.seeds.index(job.seed))


@dataclass(frozen=True)
class _Layout:
    plan: Plan
    out: Path
    entry: Entry
    seed: int
    shards: Callable[[str], ShardSet]

    @property
    def folder(self) -> Path:
        return self.out / self.entry.name / f"seed-{self.seed}"

    def job(self) -> Job:
        entry, model = self.entry, None
        if entry.pretraining and not entry.pretraining.steps:
            model = self._initialising(entry.pretraining)
        elif entry.pretraining:
            assert self.plan.shards is not None
            model = self._training("pre-training", "pretraining", entry.pretraining, {"shards": self.plan.shards}, None)
        scorings = {trial.task: self._scoring(trial, model) for trial in entry.trials}
        return Job(entry, self.seed, self.folder, model, scorings, {t.task: self._tuned_on(t) for t in entry.trials})

    def _initialising(self, how: Training) -> Step:
        assert self.plan.shards is not None
        keys, resolved = {**how.overrides, "trainer.seed": self.seed}, how.resolved.to_dict()
        sections = [resolved[name] for name in ("architecture", "model", "data", "video")]
        digest = _digest(None, sections, self.seed, self.shards(self.plan.shards).fingerprint)
        arguments = ["initialise", how.recipe, *_flags({"shards": self.plan.shards} | keys)]
        return self._step("initialising", f"initial-{digest}", arguments, digest, None)

    def _training(self, title: str, name: str, how: Training, data: Mapping[str, str], after: Step | None) -> Step:
        log_every = max(1, min(how.resolved.trainer.log_every, how.steps // _LEAST_POINTS))
        keys = {"trainer.log_every": log_every, **how.overrides, "trainer.steps": how.steps, "trainer.seed": self.seed}
        sources = {key: data[key] for key in ("shards", "val_shards") if key in data}
        start, origin = self._start(after)
        digest = _digest(origin, how.resolved.to_dict(), keys, [self.shards(s).fingerprint for s in sources.values()])
        # A run that has begun ignores --init, so other weights need another folder.
        if self.entry.weights or (after and not after.trains):
            name = f"{name}-{origin}"
        sources |= {"init": start} if start else {}
        return self._step(title, name, ["train", how.recipe, *_flags(sources | keys)], digest, after)

    def _scoring(self, trial: Trial, model: Step | None) -> Step:
        task, shards = trial.task, trial.data["test_shards"]
        if trial.tuning:
            model = self._training(f"fine-tuning for {task}", task, trial.tuning, trial.data, model)
        best = ["--best"] * bool(trial.tuning and "val_shards" in trial.data)
        settings = {f"task.{key}": value for key, value in trial.settings.items()}
        flags = _flags({"shards": shards, "device": self.entry.trainer.accelerator} | settings)
        scored, origin = self._start(model)
        digest = _digest(origin, settings, self.shards(shards).fingerprint)
        timed = ["--speed"] * (self.seed == self.entry.seeds[0])
        arguments = ["evaluate", task, str(scored), *best, *timed, *flags]
        return self._step(f"scoring {task}", f"{task}-scores-{digest}", arguments, digest, model)

    def _start(self, after: Step | None) -> tuple[str | None, str | None]:
        """The model that a step reads, and its digest."""
        if after:
            return str(after.folder), after.digest
        weights = self.entry.weights
        return (
            (weights.location, _digest(None, weights.content, weights.spec["extractor"])) if weights else (None, None)
        )

    def _tuned_on(self, trial: Trial) -> dict[str, int]:
        entries = [entry for _, entry in self.shards(trial.data["shards"]).shards] if trial.tuning else []
        return {"train_videos": sum(e.records for e in entries), "train_captions": sum(e.captions for e in entries)}

    def _step(self, title: str, name: str, arguments: list[str], digest: str, after: Step | None) -> Step:
        """All the steps of a job report to the W&B project of its first training."""
        folder, wandb = self.folder / name, self.entry.wandb
        tracking = {"mode": wandb.mode, "project": wandb.project, "entity": wandb.entity}
        tracking |= {"group": self.plan.group or self.out.name, "name": str(folder.relative_to(self.out))}
        flags = _flags({"out": str(folder)} | {f"wandb.{key}": value for key, value in tracking.items() if value})
        return Step(title, [*arguments, *flags], folder, digest, after)


def _digest(origin: str | None, *facts: Any) -> str:
    return hashlib.sha256(json.dumps([origin, *facts], sort_keys=True).encode()).hexdigest()[:12]


def _flags(values: Mapping[str, Any]) -> list[str]:
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items()]


def _text(path: Path) -> str | None:
    return path.read_text() if path.is_file() else None
