"""What a run tells its user: `metrics.jsonl`, `skipped.jsonl`, `events.jsonl`, W&B and the progress bar."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TextColumn

from datamodules.datamodule import Skip
from pipeline.runs.journal import Event
from pipeline.runs.run_folder import METRICS_NAME, SKIPPED_NAME, KnownSkips, RunFolder
from pipeline.runs.state import LoopState
from pipeline.tasks.evaluation import Result
from pipeline.tracking import Tracker

log = logging.getLogger("vidlang")

_ALIVE_SECONDS = 10
_OWN_NAMES = ("step", "stage", "loss")
"""Those by which a line of metrics is recognised."""


class Reporter:
    """With no folder, as on every rank but 0, it reports nothing."""

    def __init__(self, folder: RunFolder | None, tracker: Tracker, loggers: Sequence[Logger] = ()) -> None:
        self._folder, self._tracker, self._loggers = folder, tracker, loggers
        self.known_skips: KnownSkips = {}
        self._warned_keys: set[str] = set()
        self._bar: tuple[Progress, TaskID] | None = None
        self._step, self._shown_alive = 0, 0.0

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

    def rewind(self, state: LoopState) -> None:
        """Take back what was reported after this state."""
        self._step = state.step
        if self._folder:
            self.known_skips = self._folder.rewind(state.step, state.position)
            self._tracker.rewind(state.step)

    def event(self, event: Event, message: str, alert: str | None = None, **facts: Any) -> None:
        """`alert` is the title of a W&B alert to send with it."""
        if self._folder:
            self._folder.journal.add(event, facts.pop("step", self._step), message, **facts)
            if alert:
                self._tracker.alert(alert, message, severe=event == "failed")

    def saved(self, location: str, state: LoopState) -> None:
        is_healthy = state.healthy_step == state.step
        self.event("saved", location, step=state.step, checkpoint=state.step, healthy=is_healthy)
        self._tracker.log_checkpoint(location, state.step)

    def save_is_waiting(self, step: int, why: str) -> None:
        message = f"the checkpoint of step {step} is waiting for its store: {why}"
        log.warning(f"{message}. Training goes on meanwhile")
        self.event("outage", message, alert="A checkpoint is waiting")

    def rolled_back(self, step: int, message: str, checkpoint: int, gives_up: bool) -> None:
        if gives_up:
            self.event("diverged", message, step=step, checkpoint=checkpoint)
        else:
            log.warning(message)
            self.event("rollback", message, alert="Rolled back", step=step, checkpoint=checkpoint)

    def advance(self, step: int) -> None:
        self._step = step
        if self._folder and (now := time.monotonic()) > self._shown_alive + _ALIVE_SECONDS:
            self._shown_alive = now
            self._folder.show_life()
        if self._bar:
            with suppress(OSError):  # The terminal has hung up, and the job is about to save.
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
            if (skip.position, skip.key) not in self.known_skips:
                self._folder.append(SKIPPED_NAME, {"step": step, **asdict(skip)})
            if skip.key not in self._warned_keys:
                self._warned_keys.add(skip.key)
                log.warning(f"replaced the record {skip.key}: {skip.reason}")
                self._tracker.log(step, {"skipped/key": skip.key, "skipped/reason": skip.reason})

    def skipped_step(self, step: int, reason: str, keys: list[str]) -> None:
        if self._folder:
            self._folder.append(SKIPPED_NAME, {"step": step, "reason": reason, "keys": keys})
            log.warning(f"skipped step {step}: {reason}. Its {len(keys)} keys are in {SKIPPED_NAME}")

    def other_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """A callback's, which the user's loggers get from Lightning. They may not take the names of the run's own."""
        numbers = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
        values = {f"callback/{name}" if name in _OWN_NAMES else name: v for name, v in numbers.items() if v is not None}
        if self._folder and values:
            self._folder.append(METRICS_NAME, {"step": step, **values})
            self._tracker.log(step, values)

    def _write(self, step: int, values: dict[str, Any]) -> None:
        if self._folder:
            self._folder.append(METRICS_NAME, {"step": step, **values})
            self._tracker.log(step, values)
            for logger in self._loggers:
                logger.log_metrics({name: value for name, value in values.items() if name != "stage"}, step)
                logger.save()
