"""What a comparison has found so far, as `results.json` and as tables."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from launch.comparing.jobs import Job, Step
from pipeline.runs.run_folder import METRICS_NAME
from pipeline.tasks.evaluation import RESULT_NAME
from pipeline.tasks.registry import find_task

FORMAT_VERSION = 1
_NOT_SCORES = ("chance", "queries", "clips", "unreadable", "task", "baseline", "protocol", "format", "version")
_MOST_COLUMNS = 5


@dataclass(frozen=True)
class Outcome:
    """Of one model, seed and task."""

    model: str
    task: str
    seed: int
    status: Literal["ok", "failed", "pending"]
    scores: dict[str, float]
    chance: dict[str, float]
    error: str | None
    pretraining: dict[str, float]
    protocol: dict[str, Any]
    scoring: Step = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "scoring"}
        return fields | {"format": "vidlang-comparison", "version": FORMAT_VERSION}


class Table(NamedTuple):
    task: str
    header: list[str]
    rows: list[list[str]]


def outcomes_of(jobs: Sequence[Job]) -> list[Outcome]:
    outcomes = []
    for job in jobs:
        cost = _cost(training_lines(job.pretraining.folder))
        for task, step in job.scorings.items():
            result = json.loads((step.folder / RESULT_NAME).read_bytes()) if step.finished else {}
            scores = {name: value for name, value in result.items() if name not in _NOT_SCORES}
            status: Any = "ok" if result else "failed" if step.failure else "pending"
            chance, protocol = result.get("chance", {}), result.get("protocol", {})
            outcomes.append(
                Outcome(job.entry.name, task, job.seed, status, scores, chance, step.failure, cost, protocol, step)
            )
    return outcomes


def whole_lines(path: Path) -> list[dict[str, Any]]:
    """Of a JSON Lines file that a job may be writing, or may not have begun."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.is_file() else []


def training_lines(run: Path) -> list[dict[str, Any]]:
    return [line for line in whole_lines(run / METRICS_NAME) if "loss" in line]


def by_model(outcomes: Sequence[Outcome], task: str) -> dict[str, list[Outcome]]:
    models: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        if outcome.task == task:
            models.setdefault(outcome.model, []).append(outcome)
    return models


def shown_scores(outcomes: Sequence[Outcome], task: str) -> list[str]:
    """The task's first few, in its own order."""
    names = list(dict.fromkeys(name for one in outcomes if one.task == task for name in one.scores))
    return ([name for name in names if "/" not in name] or names)[:_MOST_COLUMNS]


def plotted_score(outcomes: Sequence[Outcome], task: str) -> str | None:
    names = shown_scores(outcomes, task)
    return next(reversed([name for name in names if name.endswith(find_task(task).headline)] or names), None)


def tables(outcomes: Sequence[Outcome]) -> list[Table]:
    return [_table(outcomes, task) for task in dict.fromkeys(outcome.task for outcome in outcomes)]


def markdown(outcomes: Sequence[Outcome]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_plain, cells))} |"

    blocks = []
    for task, header, rows in tables(outcomes):
        blocks += [f"## {task}", "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])]
    if failures := failure_lines(outcomes):
        blocks += ["## Failures", "\n".join(f"- {_plain(failure)}" for failure in failures)]
    return "\n\n".join(blocks) + "\n"


def failure_lines(outcomes: Sequence[Outcome]) -> list[str]:
    return list(dict.fromkeys(f"{one.model}, seed {one.seed}: {one.error}" for one in outcomes if one.error))


def _table(outcomes: Sequence[Outcome], task: str) -> Table:
    names, rows = shown_scores(outcomes, task), []
    digits = 3 if task in ("captioning", "regression") else 1
    for model, seeds in by_model(outcomes, task).items():
        done = [one for one in seeds if one.status == "ok"]
        others = [f"{n} {status}" for status in ("failed", "pending") if (n := sum(o.status == status for o in seeds))]
        cells = [_spread([one.scores[name] for one in done if name in one.scores], digits) for name in names]
        compute = f"{statistics.mean(one.pretraining['flops'] for one in done) / 1e12:.3g}" if done else "-"
        rows.append([model, *cells, compute, " + ".join([str(len(done))] * bool(done) + others)])
    if chance := next((one.chance for one in outcomes if one.task == task and one.chance), None):
        rows.append(["chance", *(_spread([chance[name]] if name in chance else [], digits) for name in names), "", ""])
    return Table(task, ["Model", *names, "Pre-training TFLOP", "Seeds"], rows)


def _spread(values: Sequence[float], digits: int) -> str:
    """The mean, with the sample standard deviation."""
    if not values:
        return "-"
    mean = f"{statistics.mean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def _cost(lines: Sequence[dict[str, Any]]) -> dict[str, float]:
    cost = {"steps": 0, "records": 0, "flops": 0.0, "seconds": 0.0}
    for line in lines:
        records = line["records"] - cost["records"]
        cost["flops"] += records * line.get("flops_per_record", 0)
        cost["seconds"] += records / line["samples_per_second"]
        cost["steps"], cost["records"] = line["step"], line["records"]
    return cost


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))
