"""The ranks' answers as one JSON object, and that as a table."""

import logging
import os
import platform
import statistics
import textwrap
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from itertools import groupby
from typing import Any

from datamodules.shards.piped import PREFIX
from pipeline.doctor.checks import DEVICES, STORE, Outcome
from pipeline.doctor.examination import Results, Settings
from pipeline.doctor.redaction import HIDDEN, Redactor, is_secret

log = logging.getLogger("vidlang")

FORMAT, FORMAT_VERSION = "vidlang-doctor", 1
FIGURES = {
    "product_tflops": "{} TFLOP/s",
    "all_reduce_gb_per_s": "all_reduce {} GB/s",
    "neighbour_gb_per_s": "to a neighbour {} GB/s",
    "read_mb_per_s": "{} MB/s a rank",
    "reads_per_s": "{} reads/s",
    "resume_seconds": "resumed in {} s",
    "relative_error": "relative error {}",
}
_RATES_OF_ONE_RANK = ("product_tflops", "neighbour_gb_per_s", "read_mb_per_s")
_PACKAGES = "vidlang torch torchvision triton lightning deepspeed numpy fsspec s3fs av decord timm transformers"
_VARIABLES = ("NCCL_", "CUDA_", "CUBLAS_", "GLOO_", "TORCH_", "PYTORCH_", "OMP_", "FI_", "UCX_", "VIDLANG_")
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_JOB_PARTITION")
_REASONS_SHOWN, _HOSTS_SHOWN, _WIDTH = 3, 4, 120


def build_report(results: Results, settings: Settings, seconds: float) -> dict[str, Any]:
    outcomes, shards = dict(results.outcomes), settings.shards
    if DEVICES in outcomes:
        outcomes[DEVICES] = _requiring_likeness(outcomes[DEVICES])
    if shards and PREFIX in shards and STORE in outcomes:  # No rule could find the secrets in a shell command.
        outcomes[STORE], shards = _withheld(outcomes[STORE]), PREFIX + HIDDEN
    checks = [_row(name, answers, results) for name, answers in outcomes.items()]
    facts = {rank: outcome.facts for rank, outcome in outcomes.get(DEVICES, {}).items()}
    report = {
        "ok": all(check["status"] != "failed" for check in checks),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(seconds, 1),
        "settings": {"device": settings.accelerator, "shards": shards, "checkpoint_folder": settings.save_folder},
        "versions": _versions(),
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if (name.startswith(_VARIABLES) or name in _JOB_VARIABLES) and not is_secret(name)
        },
        "ranks": [{"rank": r, "host": results.hosts.get(r), **facts.get(r, {})} for r in range(results.world_size)],
        "checks": checks,
    }
    redacted = Redactor([settings.shards, settings.save_folder], os.environ)(report)
    return {"format": FORMAT, "version": FORMAT_VERSION, **redacted}


def _requiring_likeness(answers: dict[int, Outcome]) -> dict[int, Outcome]:
    """A host that has lost its GPUs, or has another torch, is well by itself and breaks the job."""
    kinds = {
        rank: f"torch {outcome.facts['torch']} on {'a CPU' if outcome.facts['device'] == 'cpu' else 'a GPU'}"
        for rank, outcome in sorted(answers.items())
        if outcome.facts
    }
    counts = Counter(kinds.values())
    usual = max(counts, key=lambda kind: (kind.endswith("GPU"), counts[kind]), default=None)
    return answers | {
        rank: replace(answers[rank], status="failed", detail=f"has {kind}, and other ranks {usual}")
        for rank, kind in kinds.items()
        if kind != usual
    }


def _withheld(answers: dict[int, Outcome]) -> dict[int, Outcome]:
    failures = {rank: outcome for rank, outcome in answers.items() if outcome.status == "failed"}
    for reason in dict.fromkeys(outcome.detail for outcome in failures.values()):
        log.warning(f"{STORE}: {reason}")
    reason = "the command failed; the reason is only on standard error, as it may quote a secret"
    return answers | {rank: replace(one, detail=reason, log="") for rank, one in failures.items() if one.progress >= 0}


def _row(name: str, answers: dict[int, Outcome], results: Results) -> dict[str, Any]:
    by_status = {
        status: {rank: outcome for rank, outcome in sorted(answers.items()) if outcome.status == status}
        for status in ("failed", "ok", "skipped")
    }
    status = next(status for status, some in by_status.items() if some)
    passed = by_status["ok"]
    figures: dict[str, float] = {}
    slowest: dict[str, Any] | None = None
    for key in FIGURES:
        if values := {rank: outcome.figures[key] for rank, outcome in passed.items() if key in outcome.figures}:
            figures[key] = statistics.median(values.values()) if key.endswith(("_s", "flops")) else max(values.values())
            if key in _RATES_OF_ONE_RANK and len(values) > 1:
                rank = min(values, key=values.__getitem__)
                slowest = {"rank": rank, "host": results.hosts.get(rank), "figure": key, "value": values[rank]}
    notes = _reasons(by_status["failed"], results, named=results.world_size > 1)
    if passed:
        summaries = " or ".join(dict.fromkeys(outcome.detail for outcome in passed.values()))
        measured = ", ".join(_figure(key, value) for key, value in figures.items())
        notes.append("the others passed: " * bool(notes) + (f"{measured} ({summaries})" if measured else summaries))
    if slowest:
        notes.append(f"slowest: {_named([slowest['rank']], results)}, {_figure(slowest['figure'], slowest['value'])}")
    notes += _reasons(by_status["skipped"], results, named=len(by_status["skipped"]) < results.world_size)
    return {
        "name": name,
        "status": status,
        "detail": "; ".join(notes),
        "seconds": round(results.seconds[name], 1) if name in results.seconds else None,
        "figures": figures,
        "failed_ranks": sorted(by_status["failed"], key=lambda rank: answers[rank].progress),
        "slowest": slowest,
        "ranks": [
            {"rank": rank, **{key: asdict(outcome)[key] for key in ("status", "detail", "figures", "log")}}
            for rank, outcome in sorted(answers.items())
        ],
    }


def _reasons(answers: dict[int, Outcome], results: Results, named: bool) -> list[str]:
    """Each with its ranks, the likeliest cause first."""
    ranks: dict[str, list[int]] = {}
    for rank, outcome in sorted(answers.items(), key=lambda item: item[1].progress):
        ranks.setdefault(outcome.detail, []).append(rank)
    reasons = [f"{_named(some, results)}: {reason}" if named else reason for reason, some in ranks.items()]
    more = len(reasons) - _REASONS_SHOWN
    return reasons[:_REASONS_SHOWN] + [f"{more} more reasons are in the JSON"] * (more > 0)


def _named(ranks: list[int], results: Results) -> str:
    """As in `ranks 0-3, 7 on a, b`."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])]
    numbers = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    hosts = list(dict.fromkeys(results.hosts.get(rank, "a host that never answered") for rank in ranks))
    where = ", ".join(hosts) if len(hosts) <= _HOSTS_SHOWN else f"{len(hosts)} hosts"
    return f"rank{'s' * (len(ranks) > 1)} {numbers} on {where}"


def _figure(key: str, value: float) -> str:
    return FIGURES[key].format(f"{value:,.0f}" if value >= 100 else f"{value:.2g}")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def table_of(report: dict[str, Any]) -> str:
    checks, ranks = report["checks"], report["ranks"]
    width = max(len(check["name"]) for check in checks) + 2
    lines = [f"{'check':{width}}{'status':9}result"]
    for check in checks:
        start = f"{check['name']:{width}}{check['status']:9}"
        lines += textwrap.wrap(
            check["detail"] or "-",
            _WIDTH,
            initial_indent=start,
            subsequent_indent=" " * len(start),
            break_long_words=False,
            break_on_hyphens=False,
        )
    counts = Counter(check["status"] for check in checks)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("ok", "failed", "skipped"))
    hosts = len({rank["host"] for rank in ranks} - {None})
    return "\n".join([*lines, f"{tally} in {report['seconds']:.0f} s; ranks: {len(ranks)}; hosts: {hosts}"])
