"""`vidlang status`: how a run is doing."""

from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Any

from datamodules.core.files import json_text
from pipeline.jobs.status import RunStatus, status


def status_command(options: Any) -> None:
    found = status(options.run)
    if options.json:
        print(json_text(asdict(found)))
        return
    rows = [(name, value) for name, value in _rows(found).items() if value]
    print(f"{found.state}: {found.reason}", *(f"{name:<22}{value}" for name, value in rows), sep="\n")
    for event in found.events:
        when = datetime.fromtimestamp(event["time"]).astimezone()
        print(f"{when:%Y-%m-%d %H:%M:%S}   {event['event']} at step {event['step']}: {event['message']}")


def _rows(run: RunStatus) -> dict[str, str | None]:
    def shown(value: float | None, form: str) -> str | None:
        return None if value is None else form.format(value)

    has_trained = run.samples_per_second is not None
    slowest = shown(run.slowest_rank_lag, f"{run.slowest_rank}, behind the median rank by {{:.0%}} of the time")
    return {
        "step": f"{run.step} of {run.total_steps}" + (f" ({run.stage})" if run.stage else "")
        if run.total_steps
        else "",
        "loss": shown(run.loss, "{:.4g}") or ("not finite" if has_trained else None),
        "throughput": shown(run.samples_per_second, "{:.1f} records a second" + (shown(run.mfu, ", {:.1%} MFU") or "")),
        "data wait": shown(run.data_wait_share, "{:.0%} of the time"),
        "slowest rank": slowest,
        "time left": str(timedelta(seconds=round(run.seconds_left))) if run.seconds_left else None,
        "restarts": str(run.restarts),
        "rollbacks": str(run.rollbacks),
        "skipped records": shown(run.skipped_records, "{}"),
        "skipped steps": shown(run.skipped_steps, "{}"),
        "last good checkpoint": run.last_good_checkpoint or "none",
    }
