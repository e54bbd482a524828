"""`vidlang bench`."""

import json
from dataclasses import asdict
from typing import Any

from pipeline.measuring.bench import BenchReport, StageBench, bench


def bench_command(options: Any) -> None:
    report = bench(
        options.recipe,
        options.shards,
        options.overrides,
        init=options.init,
        ranks=options.ranks,
        seconds=options.seconds,
    )
    if options.json:
        former = "groups_per_pass", "largest_groups_per_pass"  # Released names, which scripts may read.
        stages = [asdict(stage) | {name: getattr(stage, name) for name in former} for stage in report.stages]
        print(json.dumps(asdict(report) | {"stages": stages}))
        return
    print(f"{report.device}, in {report.precision}; {report.data}; one rank of {report.ranks}")
    for stage in report.stages:
        print(f"\nStage {stage.stage}", *(f"  {name:19}{value}" for name, value in _rows(report, stage)), sep="\n")


def _rows(report: BenchReport, stage: StageBench) -> list[tuple[str, str]]:
    limit = f"the {stage.limited_by}"
    if stage.limited_by == "loader":
        limit += f"; given the cores, --trainer.workers {stage.workers_to_keep_up} would keep up"
    return [
        ("loader", f"{stage.loader_records_per_second:,.1f} records a second with trainer.workers {report.workers}"),
        ("model", f"{stage.model_records_per_second:,.1f} records a second, {stage.step_seconds:.3g} s a step"),
        ("limited by", limit),
        ("real tokens", f"{stage.tokens_per_second:,.0f} a second" + (f", MFU {stage.mfu:.1%}" if stage.mfu else "")),
        (
            "peak memory",
            f"{stage.peak_memory_bytes / 1e9:.2f} GB with {stage.groups_per_micro_batch} groups in a micro-batch",
        ),
        ("largest that fits", f"--stages.{stage.stage}.groups_per_micro_batch {stage.largest_groups_per_micro_batch}"),
    ]


def parameters_command(options: Any) -> None:
    from pipeline.measuring.parameters import list_parts

    parts = list_parts(options.recipe, options.shards, options.overrides, options.init, options.depth)
    if options.json:
        print(json.dumps({"parts": [asdict(part) for part in parts]}))
        return
    width = max(len(part.name) for part in parts)
    print(f"{'part':{width}}{'parameters':>14}", *(f"{stage:>20}" for stage in parts[0].learning_rates))
    for part in parts:
        ends = (dict.fromkeys([rates[0], rates[-1]]) for rates in part.learning_rates.values())
        cells = (" to ".join(f"{rate:.3g}" if rate else "frozen" for rate in both) for both in ends)
        print(f"{part.name:{width}}{part.parameters:14,}", *(f"{cell:>20}" for cell in cells))
