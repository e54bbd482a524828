"""A comparison's files: `results.json`, `results.md`, plots for each task, and `report.html`."""

import fcntl
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from datamodules.core.files import json_text, publish
from launch.comparing import plots
from launch.comparing.jobs import Job, Step
from launch.comparing.results import (
    CONTROLS_TITLE,
    PUBLISHED_TITLE,
    Outcome,
    beside_controls,
    beside_published,
    by_model,
    failure_lines,
    markdown,
    outcomes_of,
    plotted_score,
    tables,
    training_lines,
    whole_lines,
)
from pipeline.tasks.evaluation import PREDICTIONS_NAME

REPORT_NAME = "report.html"
_EXAMPLES, _CURVE_POINTS = 8, 200
_COSTS: dict[str, tuple[str, Callable[[Outcome], float | None]]] = {
    "": ("pre-training TFLOP", lambda one: one.pretraining["flops"] / 1e12),
    "-parameters": ("million parameters", lambda one: one.protocol.get("parameters", 0) / 1e6),
    "-speed": ("examples a second", lambda one: one.protocol.get("examples_per_second")),
}
"""What a score is plotted against, by the end of the plot's name."""
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 64rem; padding: 0 1rem; color: #1c1c1c }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; border-top: 2px solid #ccc; padding-top: 1rem } h3 { font-size: 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } .wide { overflow-x: auto }
th, td { border-bottom: 1px solid #ddd; padding: .2rem .6rem; text-align: left; vertical-align: top }
td:first-child { min-width: 9rem } li, td:first-child { overflow-wrap: anywhere } .failed { color: #b02a1e }
svg { max-width: 100%; margin-top: .6rem }
"""


def write_report(jobs: Sequence[Job], out: Path) -> list[Outcome]:
    with (out / ".report.lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # Slurm jobs that end together would otherwise publish over each other.
        outcomes = outcomes_of(jobs)
        publish(out / "results.json", json_text([outcome.to_dict() for outcome in outcomes], indent=1))
        publish(out / "results.md", markdown(outcomes))
        sections = []
        for task, header, rows in tables(outcomes):
            drawn = {ending: _score_plot(outcomes, task, *cost) for ending, cost in _COSTS.items()}
            for ending, plot in drawn.items():
                if plot:
                    publish(out / f"{task}{ending}.svg", plot)
            sections += [f"<h2>{task}</h2>", _protocol(outcomes, task), _table(header, rows)]
            if controlled := beside_controls(outcomes, task):
                sections += [f"<h3>{CONTROLS_TITLE}</h3>", _table(controlled.header, controlled.rows)]
            sections += [_published(outcomes, task), *drawn.values()]
            sections += [_examples(outcomes, task), _curves("Fine-tuning loss", _tunings(jobs, task))]
        pretrainings = [(job.entry.name, job.pretraining) for job in jobs if job.pretraining]
        pretraining = _curves("Pre-training loss", pretrainings, "h2")
        publish(out / REPORT_NAME, _page(out.name, failure_lines(outcomes), "\n".join([*sections, pretraining])))
    return outcomes


def _page(title: str, failures: Sequence[str], body: str) -> str:
    listed = "".join(f"<li>{escape(line)}</li>" for line in failures)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{escape(title)}</h1>
<p>A score is the mean over seeds, ± their standard deviation. A bar spans the seeds, and each has a curve.
Losses are sums of different objectives, and cannot be compared between models.</p>
<ul class="failed">{listed}</ul>
{body}</body></html>
""".encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f'<div class="wide"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'


def _protocol(outcomes: Sequence[Outcome], task: str) -> str:
    used = {(one.protocol["shards"], one.protocol["records"]) for one in outcomes if one.task == task and one.protocol}
    return "".join(f"<p>Scored on the {records} records of {escape(shards)}.</p>" for shards, records in sorted(used))


def _published(outcomes: Sequence[Outcome], task: str) -> str:
    beside, remarks = beside_published(outcomes, task)
    table = _table(beside.header, beside.rows) if beside else ""
    listed = "".join(f"<li>{escape(remark)}</li>" for remark in remarks)
    return f"<h3>{PUBLISHED_TITLE}</h3>{table}<ul>{listed}</ul>" if remarks else ""


def _score_plot(outcomes: Sequence[Outcome], task: str, across: str, cost: Callable[[Outcome], float | None]) -> str:
    if (score := plotted_score(outcomes, task)) is None:
        return ""
    points, chance = [], None
    for model, seeds in by_model(outcomes, task).items():
        done = [one for one in seeds if score in one.scores]
        if costs := [found for one in done if (found := cost(one))]:
            points.append(plots.Point(model, statistics.mean(costs), [one.scores[score] for one in done]))
            chance = done[0].chance.get(score)
    return plots.score_against_compute(score, points, chance, across) if points else ""


def _tunings(jobs: Sequence[Job], task: str) -> list[tuple[str, Step]]:
    return [(job.entry.name, step) for job in jobs if task in job.scorings and (step := job.tuning(job.scorings[task]))]


def _curves(title: str, runs: Sequence[tuple[str, Step]], tag: str = "h3") -> str:
    curves: dict[str, list[list[tuple[float, float]]]] = {}
    for model, step in runs:
        if points := [(line["step"], line["loss"]) for line in training_lines(step.folder) if line["loss"] is not None]:
            size = -(-len(points) // _CURVE_POINTS)
            runs_of_points = (points[first : first + size] for first in range(0, len(points), size))
            curve = [(some[-1][0], statistics.fmean(loss for _, loss in some)) for some in runs_of_points]
            curves.setdefault(model, []).append(curve)
    drawn = "".join(plots.loss_curves(model, seeds) for model, seeds in curves.items())
    return f"<{tag}>{title}</{tag}>{drawn}" if drawn else ""


def _examples(outcomes: Sequence[Outcome], task: str) -> str:
    """The same evenly spread examples for every model, from its first seed that has finished."""
    answers: dict[tuple[Any, ...], dict[str, dict[str, Any]]] = {}
    models = []
    for model, seeds in by_model(outcomes, task).items():
        if done := next((one for one in seeds if one.status == "ok"), None):
            rows = whole_lines(done.scoring.folder / PREDICTIONS_NAME)
            if not answers:
                answers = {_identity(row): {} for row in rows[:: max(1, -(-len(rows) // _EXAMPLES))]}
            for row in rows:
                answers.get(_identity(row), {})[model] = row
            models.append(model)
    if not answers:
        return ""
    firsts = [(next(iter(rows.values())), rows) for rows in answers.values()]
    if task == "retrieval":
        cells = [
            [row["query"], row["key"], *(f"{rows[m]['rank']:g}" if m in rows else "" for m in models)]
            for row, rows in firsts
        ]
        return "<h3>The rank of each query's own clip</h3>" + _table(["Query", "Clip", *models], cells)
    blocks = [
        _table([row["key"], _brief(row["target"])], [[model, _brief(own["prediction"])] for model, own in rows.items()])
        for row, rows in firsts
    ]
    return "<h3>Each model's answer, under the dataset's</h3>" + "<br>".join(blocks)


def _identity(row: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(str(row.get(name)) for name in ("key", "id", "start", "end", "query", "question"))


def _brief(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], str):
        return " / ".join(value[:2])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)[:200]
