"""What a run tells its user: `metrics.jsonl`, `skipped.jsonl`, W&B and the progress bar."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TextColumn

from datamodules.training_data import Skip
from pipeline.tasks.evaluation import Result
from pipeline.training.run_folder import METRICS_NAME, SKIPPED_NAME, RunFolder
from pipeline.training.state import LoopState
from pipeline.training.tracking import Tracker

log = logging.getLogger("vidlang")


class Reporter:
    """With no folder, as on every rank but 0, it reports nothing."""

    def __init__(self, folder: RunFolder | None, tracker: Tracker, known_skips: dict[tuple[int, str], str]) -> None:
        self._folder, self._tracker = folder, tracker
        self._known_skips = known_skips
        self._warned_keys: set[str] = set()
        self._bar: tuple[Progress, TaskID] | None = None

    @property
    def path(self) -> Path | None:
        return None if self._folder is None else self._folder.path

    @contextmanager
    def progress_bar(self, stage: str, state: LoopState) -> Iterator[None]:
        """A bar on a terminal. In a job's log file, each logged step is a plain line instead."""
        console = Console(stderr=True)
        if self._folder is None or not console.is_terminal:
            yield
            return
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[figures]}"))
        # Refreshed from the loop, because a drawing thread could hold a lock at the moment a worker is forked.
        with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False) as progress:
            self._bar = progress, progress.add_task(stage, total=state.total_steps, completed=state.step, figures="")
            try:
                yield
            finally:
                self._bar = None

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar[0].update(self._bar[1], completed=step, refresh=True)

    def training(self, state: LoopState, stage: str, metrics: dict[str, float]) -> None:
        self._write(state.step, {"stage": stage, **metrics})
        figures = f"loss {metrics['loss']:.3f}, {metrics['samples_per_second']:.0f} samples/s"
        if self._bar:
            self._bar[0].update(self._bar[1], figures=figures)
        elif self._folder:
            log.info(f"step {state.step}/{state.total_steps} ({stage}): {figures}")

    def validation(self, step: int, result: Result) -> None:
        values = result.scores | {"unreadable": len(result.unreadable)}
        self._write(step, {f"val/{name}": value for name, value in values.items()})
        self._tracker.log_examples(step, "val/examples", result.predictions)
        if self._folder:
            shown = ", ".join(f"{name} {value:.3g}" for name, value in result.scores.items())
            log.info(f"step {step} validation: {shown}")

    def skipped_records(self, step: int, skips: list[Skip]) -> None:
        if self._folder is None:
            return
        for skip in sorted(skips, key=lambda skip: skip.position):
            if (skip.position, skip.key) not in self._known_skips:
                self._folder.append(SKIPPED_NAME, {"step": step, **asdict(skip)})
            if skip.key not in self._warned_keys:
                self._warned_keys.add(skip.key)
                log.warning(f"replaced the record {skip.key}: {skip.reason}")
                self._tracker.log(step, {"skipped/key": skip.key, "skipped/reason": skip.reason})

    def skipped_step(self, step: int, reason: str, keys: list[str]) -> None:
        if self._folder:
            self._folder.append(SKIPPED_NAME, {"step": step, "reason": reason, "keys": keys})
            log.warning(f"skipped step {step}: {reason}. Its {len(keys)} keys are in {SKIPPED_NAME}")

    def _write(self, step: int, values: dict[str, Any]) -> None:
        if self._folder:
            self._folder.append(METRICS_NAME, {"step": step, **values})
            self._tracker.log(step, values)
