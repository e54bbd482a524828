"""How a run is doing, from the files in its folder. Nothing here imports torch or changes a file."""

from __future__ import annotations

import os
import re
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from datamodules.core.errors import UserError
from datamodules.io import storage
from pipeline.checkpoint.state import CheckpointState, DamagedCheckpoint, folder_name
from pipeline.distributed.watchdog import STALL_SECONDS
from pipeline.runs.journal import parse_line
from pipeline.runs.run_folder import LOCK_NAME, METRICS_NAME, RunFolder

State = Literal["running", "stopped", "finished", "failed"]
_ENDINGS = ("stopped", "finished", "failed")
_TAIL_BYTES = 2**16
_SHOWN_EVENTS = 5


@dataclass(frozen=True)
class RunStatus:
    """docs/status.md describes each field. One that the run has not recorded is None."""

    state: State
    reason: str
    step: int
    total_steps: int | None = None
    stage: str | None = None
    loss: float | None = None
    samples_per_second: float | None = None
    mfu: float | None = None
    data_wait_share: float | None = None
    slowest_rank: int | None = None
    slowest_rank_lag: float | None = None
    seconds_left: float | None = None
    restarts: int = 0
    rollbacks: int = 0
    skipped_records: int | None = None
    skipped_steps: int | None = None
    last_good_checkpoint: str | None = None
    last_good_step: int | None = None
    events: tuple[dict[str, Any], ...] = ()


def status(run: str | os.PathLike[str]) -> RunStatus:
    """How a run is doing, read from its folder alone."""
    folder = RunFolder(Path(run).expanduser().resolve())
    if (config := folder.read_config()) is None:
        if folder.is_locked():
            return RunStatus("running", "its first job is starting", 0)
        if (folder.path / "slurm").is_dir():
            return RunStatus("stopped", "it was submitted to Slurm, and no job has begun to train", 0)
        raise UserError(f"{run} is not a run, as it has no config.yaml; give the folder that was `train`'s --out")
    events, metrics = folder.journal.read(), _last_training_line(folder.path / METRICS_NAME)
    starts = [number for number, event in enumerate(events) if event["event"] == "started"]
    latest = events[starts[-1] :] if starts else events
    stage_steps = config["run"].get("stage_steps") or {}
    total = sum(stage_steps.values())
    good_step, good = _last_good(folder, config, events)
    state, reason = _state(folder, latest, finished=good_step == total)
    # Events after a rollback carry the steps that it undid.
    since_rollback = [event for event in latest[-1:] if event["event"] not in ("rollback", "diverged")]
    step = max([metrics.get("step", 0), *(event["step"] for event in since_rollback)])
    total = step if state == "finished" and latest and latest[-1].get("early") else total
    step = total if state == "finished" else step
    rate = metrics.get("samples_per_second")
    figures = ("stage", "loss", "samples_per_second", "mfu", "data_wait_share", "slowest_rank", "slowest_rank_lag")
    return RunStatus(
        state,
        reason,
        step,
        total,
        **{name: metrics.get(name) for name in (*figures, "skipped_records", "skipped_steps")},
        seconds_left=_records_left(config, stage_steps, step) / rate if rate else None,
        restarts=max(0, len(starts) - 1),
        rollbacks=sum(event["event"] == "rollback" for event in events),
        last_good_checkpoint=good,
        last_good_step=good_step,
        events=tuple(event for event in events if event["event"] != "saved")[-_SHOWN_EVENTS:],
    )


def _state(folder: RunFolder, latest: list[dict[str, Any]], finished: bool) -> tuple[State, str]:
    """From the events of the latest job."""
    ending = next((event for event in latest if event["event"] in _ENDINGS), None)
    holder, quiet = "", float("inf")
    with suppress(OSError):
        lock = folder.path / LOCK_NAME
        holder, quiet = lock.read_text(errors="replace"), time.time() - lock.stat().st_mtime
    # Some file systems keep a lock to its own host.
    is_elsewhere = bool(latest and holder) and not holder.endswith(f" on {socket.gethostname()}")
    if folder.is_locked() or (is_elsewhere and not ending and quiet < STALL_SECONDS):
        if latest and latest[-1]["event"] == "outage":
            return "running", f"{holder}; {latest[-1]['message']}"
        is_stalled = quiet > STALL_SECONDS or (
            latest and latest[-1]["event"] == "stall" and _is_last_news(latest, quiet)
        )
        return "running", holder + (f", which has ended no step for {quiet:.0f} seconds" if is_stalled else "")
    if ending:
        return ending["event"], ending["message"]
    if finished:
        return "finished", "all steps are done"
    if latest:
        return "failed", "its job ended without a word, as after SIGKILL or a lost host; the same command continues"
    return "stopped", "no job is running, and the last one kept no events"


def _is_last_news(latest: list[dict[str, Any]], quiet: float) -> bool:
    return latest[-1]["time"] > time.time() - quiet


def _last_training_line(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        lines = map(parse_line, reversed(file.read().splitlines()))
        return next((line for line in lines if line and "loss" in line), {})
    return {}


def _last_good(
    folder: RunFolder, config: dict[str, Any], events: list[dict[str, Any]]
) -> tuple[int | None, str | None]:
    """The newest that was saved at a healthy step. A remote store is not asked, as that may take minutes."""
    store = config["run"]["checkpoints"] if config["checkpoint"]["folder"] else str(folder.path / "checkpoints")
    if storage.is_remote(store):
        step = None
        for event in events:
            if "checkpoint" in event and event.get("healthy", event["event"] != "started" or step is None):
                step = event["checkpoint"] or None
        return step, step and storage.join(store, folder_name(step))
    ids = folder.run_ids()
    for path in sorted((p for p in Path(store).glob("step-*") if re.fullmatch(r"step-\d{8}", p.name)), reverse=True):
        with suppress(FileNotFoundError, DamagedCheckpoint):
            checkpoint = CheckpointState.open(str(path))
            has_files = all((path / name).is_file() for name in checkpoint.fields["checksums"])
            if checkpoint.is_healthy and has_files and (checkpoint.run_id in ids or not ids):
                return checkpoint.step, str(path)
    return None, None


def _records_left(config: dict[str, Any], stage_steps: dict[str, int], step: int) -> int:
    left, end = 0, 0
    for name, steps in stage_steps.items():
        end += steps
        left += min(steps, max(0, end - step)) * config["stages"][name]["global_batch_size"]
    return left
