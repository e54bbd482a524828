"""What a comparison has found so far, as `results.json` and as tables."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

from launch.comparing.controls import ZERO_SHOT
from launch.comparing.intervals import Interval
from launch.comparing.jobs import Job, Step
from launch.comparing.plan import Trial
from launch.comparing.published import facts_of
from pipeline.runs.run_folder import METRICS_NAME
from pipeline.tasks.evaluation import PREDICTIONS_NAME, RESULT_NAME
from pipeline.tasks.registry import find_task

FORMAT_VERSION = 1
_NOT_SCORES = ("chance", "queries", "clips", "unreadable", "task", "baseline", "protocol", "format", "version")
_MOST_COLUMNS = 5
PUBLISHED_TITLE = "Against published scores"
CONTROLS_TITLE = "Against the controls, with 95% intervals over the seeds"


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
    published: dict[str, Any] | None = None
    controls: dict[str, str] = field(default_factory=dict)
    """The rows that it is measured against, each with its kind."""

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
        cost = _cost(training_lines(job.pretraining.folder) if job.pretraining else [])
        for trial in job.entry.trials:
            task, step = trial.task, job.scorings[trial.task]
            result = json.loads((step.folder / RESULT_NAME).read_bytes()) if step.finished else {}
            scores = {name: value for name, value in result.items() if name not in _NOT_SCORES}
            status: Any = "ok" if result else "failed" if step.failure else "pending"
            chance, protocol = result.get("chance", {}), result.get("protocol", {})
            fields = (
                scores,
                chance,
                step.failure,
                cost,
                protocol,
                step,
                _published(job, trial, result),
                job.entry.controls,
            )
            outcomes.append(Outcome(job.entry.name, task, job.seed, status, *fields))
    return outcomes


def _published(job: Job, trial: Trial, result: dict[str, Any]) -> dict[str, Any] | None:
    if not (trial.published and result):
        return None
    keys = (row["key"] for row in whole_lines(job.scorings[trial.task].folder / PREDICTIONS_NAME))
    found = trial.published.against(facts_of(result, keys) | job.tuned_on[trial.task])
    if trial.tuning and trial.tuning.steps != (whole := sum(trial.tuning.resolved.stage_steps().values())):
        found["note"] = (
            f"Fine-tuning took {trial.tuning.steps:,} steps, and its recipe has {whole:,}. {found['note']}".strip()
        )
    return found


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
    """The task's first few, in its own order, and its headline scores wherever they come."""
    names = list(dict.fromkeys(name for one in outcomes if one.task == task for name in one.scores))
    plain = [name for name in names if "/" not in name]
    first, headline = (plain or names)[:_MOST_COLUMNS], find_task(task).headline
    return [*first, *(name for name in plain[_MOST_COLUMNS:] if name.endswith(headline))]


def plotted_score(outcomes: Sequence[Outcome], task: str) -> str | None:
    names = shown_scores(outcomes, task)
    return next(reversed([name for name in names if name.endswith(find_task(task).headline)] or names), None)


def tables(outcomes: Sequence[Outcome]) -> list[Table]:
    return [_table(outcomes, task) for task in dict.fromkeys(outcome.task for outcome in outcomes)]


def beside_published(outcomes: Sequence[Outcome], task: str) -> tuple[Table | None, list[str]]:
    """The models whose split and inputs are the published ones, and a remark on each that has such scores."""
    same: dict[str, list[Outcome]] = {}
    quoted: dict[str, dict[str, float]] = {}
    remarks = []
    for model, seeds in by_model(outcomes, task).items():
        if not (found := [one.published for one in seeds if one.published]):
            continue
        source, note = found[0]["source"], found[0]["note"]
        if differences := "; ".join(dict.fromkeys(line for one in found for line in one["differences"])):
            remarks.append(f"{model} is not comparable with {source}. These differ: {differences}.")
        else:
            same[model], quoted[model] = seeds, found[0]["scores"]
            remarks.append(f"{model} has the split and inputs of {source}. {note}".strip())
    names, digits = list(dict.fromkeys(name for scores in quoted.values() for name in scores)), _digits(task) + 1
    rows = []
    for model, seeds in same.items():
        measured = (_spread([one.scores[name] for one in seeds if name in one.scores], digits) for name in names)
        published = (f"{quoted[model][name]:g}" if name in quoted[model] else "-" for name in names)
        rows += [[model, "measured", *measured], [model, "published", *published]]
    return Table(task, ["Model", "Score", *names], rows) if rows else None, remarks


def beside_controls(outcomes: Sequence[Outcome], task: str) -> Table | None:
    """A row for each model, control and headline score."""
    models, digits, rows = by_model(outcomes, task), _digits(task), []
    names = [name for name in shown_scores(outcomes, task) if name.endswith(find_task(task).headline)]
    for model, seeds in models.items():
        for (control, kind), name in product(seeds[0].controls.items(), names):
            sides = seeds, models.get(control, [])
            own, other = ([one.scores[name] for one in side if name in one.scores] for side in sides)
            if own and other:
                ours, theirs = Interval.of(own), Interval.of(other, is_exact=kind == ZERO_SHOT)
                figures = ours.text(digits), theirs.text(digits), f"{ours.mean - theirs.mean:+.{digits}f}"
                rows.append([model, control, name, *figures, ours.verdict(theirs)])
    header = ["Model", "Control", "Score", "The model's", "The control's", "Difference", "The model is"]
    return Table(task, header, rows) if rows else None


def markdown(outcomes: Sequence[Outcome]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_plain, cells))} |"

    def grid(table: Table) -> str:
        return "\n".join([line(table.header), "|" + "---|" * len(table.header), *map(line, table.rows)])

    blocks = []
    for table in tables(outcomes):
        blocks += [f"## {table.task}", grid(table)]
        if controlled := beside_controls(outcomes, table.task):
            blocks += [f"### {CONTROLS_TITLE}", grid(controlled)]
        beside, remarks = beside_published(outcomes, table.task)
        if remarks:
            listed = "\n".join(f"- {_plain(remark)}" for remark in remarks)
            blocks += [f"### {PUBLISHED_TITLE}", *([grid(beside)] if beside else []), listed]
    if failures := failure_lines(outcomes):
        blocks += ["## Failures", "\n".join(f"- {_plain(failure)}" for failure in failures)]
    return "\n\n".join(blocks) + "\n"


def failure_lines(outcomes: Sequence[Outcome]) -> list[str]:
    return list(dict.fromkeys(f"{one.model}, seed {one.seed}: {one.error}" for one in outcomes if one.error))


def _table(outcomes: Sequence[Outcome], task: str) -> Table:
    names, rows = shown_scores(outcomes, task), []
    digits = _digits(task)
    for model, seeds in by_model(outcomes, task).items():
        done = [one for one in seeds if one.status == "ok"]
        others = [f"{n} {status}" for status in ("failed", "pending") if (n := sum(o.status == status for o in seeds))]
        cells = [_spread([one.scores[name] for one in done if name in one.scores], digits) for name in names]
        flops = [one.pretraining["flops"] for one in done if one.pretraining["steps"]]
        compute = f"{statistics.mean(flops) / 1e12:.3g}" if flops else "-"
        rows.append([model, *cells, compute, " + ".join([str(len(done))] * bool(done) + others)])
    if chance := next((one.chance for one in outcomes if one.task == task and one.chance), None):
        rows.append(["chance", *(_spread([chance[name]] if name in chance else [], digits) for name in names), "", ""])
    return Table(task, ["Model", *names, "Pre-training TFLOP", "Seeds"], rows)


def _digits(task: str) -> int:
    return 3 if task in ("captioning", "regression") else 1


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
