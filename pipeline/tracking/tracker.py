"""What a job calls to report to W&B."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.core.files import publish
from pipeline.runs.run_folder import ID_NAME, METRICS_NAME
from pipeline.tracking.journal import ROLLBACK_KEY, Journal
from pipeline.tracking.sender import Sender

if TYPE_CHECKING:
    from pipeline.config.sections import WandbConfig

log = logging.getLogger("vidlang")

JOURNAL_NAME = "wandb/journal"
_EXAMPLES = 50
_TITLE_LENGTH, _TEXT_LENGTH = 63, 4096
_STAGING_VARIABLE = "WANDB_DATA_DIR"


class Tracker:
    """Does nothing until opened, which only rank 0 does. No method raises, and any thread may call them."""

    def __init__(self, config: WandbConfig) -> None:
        self._config = config
        self._sender: Sender | None = None
        self._id_file: Path | None = None
        self._sets_staging = False

    def open(self, folder: Path, run_id: str, recipe: dict[str, Any], *, continuing: bool = True) -> None:
        """Without `continuing`, as for an evaluation, it neither reads nor changes what a training run keeps here."""
        self._id_file = folder / ID_NAME if continuing else None
        with _reported():
            journal = Journal(folder / JOURNAL_NAME if continuing else None)
            wandb_id = _stored_id(self._id_file, journal.notes.get("id", run_id), run_id)
            self._write_id(wandb_id)
            if (settings := self._client_settings(folder)) is None:
                return
            self._use_id(journal, (settings.sweep_id and settings.run_id) or wandb_id, run_id)
            if continuing:
                journal.add_missing(folder / METRICS_NAME)
            self._start(folder, journal, settings, recipe)

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._add(step=step, values=values)

    def log_examples(self, step: int, name: str, rows: list[dict[str, Any]]) -> None:
        """A table of some of the rows, evenly spread. Every cell is text."""
        if self._sender and rows:
            with _reported():
                columns, shown = list(rows[0]), rows[:: -(-len(rows) // _EXAMPLES)]
                cells = [[_as_text(row.get(column)) for column in columns] for row in shown]
                self._add(step=step, table={"name": name, "columns": columns, "cells": cells})

    def log_checkpoint(self, location: str, step: int) -> None:
        if (sender := self._sender) and self._config.log_checkpoints:
            with _reported():
                sender.checkpoints.add(location, step)
                sender.wake()

    def alert(self, title: str, text: str, severe: bool = False) -> None:
        if len(title) > _TITLE_LENGTH:
            title, text = f"{title[: _TITLE_LENGTH - 3]}...", f"{title}\n{text}"
        self._add(alert={"title": title, "text": text[:_TEXT_LENGTH], "level": "ERROR" if severe else "WARN"})

    def rewind(self, step: int) -> None:
        """The run went back to `step`, so later steps come again with other values."""
        self.log(step, {ROLLBACK_KEY: step})

    def close(self, failed: bool, preempted: bool = False) -> None:
        """Send what is left, or say how to. A `preempted` run will continue, and has little time to wait."""
        sender, self._sender = self._sender, None
        with _reported():
            if sender:
                sender.close(failed, preempted)
                if self._config.log_checkpoints:
                    sender.checkpoints.remove_links()
        if self._sets_staging:
            self._sets_staging = False
            os.environ.pop(_STAGING_VARIABLE, None)

    def _client_settings(self, folder: Path) -> Any:
        """What the client makes of its variables and settings files, or None if W&B is turned off."""
        mode = self._config.mode
        if mode == "disabled" or (mode == "auto" and os.environ.get("WANDB_MODE") == "disabled"):
            return None
        import wandb

        if _STAGING_VARIABLE not in os.environ:  # Or tables would wait for their upload in the home folder.
            os.environ[_STAGING_VARIABLE], self._sets_staging = str(folder.absolute() / "wandb"), True
        settings = wandb.setup(wandb.Settings(silent=True)).settings
        return None if mode == "auto" and settings.mode == "disabled" else settings

    def _start(self, folder: Path, journal: Journal, settings: Any, recipe: dict[str, Any]) -> None:
        config, project, entity = self._config, settings.project, settings.entity
        if not settings.sweep_id:  # In a sweep, the client takes the agent's id, project and entity whatever we say.
            project, entity = config.project or project, config.entity or entity
        if project not in (None, journal.notes.get("project", project)):
            journal.note(sent=None, segments={}, entity=None)
        notes = journal.notes
        journal.note(project=project or notes.get("project", "vidlang"), entity=entity or notes.get("entity"))
        online = config.mode == "auto" and settings.mode not in ("offline", "dryrun")
        why = _missing_key() if online else ""
        if why or not online:
            log.info(f"{why}W&B logs offline, to {folder / 'wandb'}")
        options = {"name": config.name or settings.run_name or folder.name, "group": config.group, "config": recipe}
        self._sender = Sender(folder, journal, options, online and not why, lambda new: self._use_id(journal, new))
        if config.log_checkpoints:
            self._sender.checkpoints.remove_links()
        self._sender.start()

    def _use_id(self, journal: Journal, wandb_id: str, first_id: str | None = None) -> None:
        """A run under a new id has been sent nothing."""
        if (old := journal.notes.get("id", first_id)) != wandb_id:
            journal.note(sent=None, segments={}, former_ids=[*journal.notes.get("former_ids", ()), old])
        journal.note(id=wandb_id)
        self._write_id(wandb_id)

    def _write_id(self, wandb_id: str) -> None:
        if self._id_file:
            with suppress(OSError):
                publish(self._id_file, f"{wandb_id}\n")

    def _add(self, **entry: Any) -> None:
        if sender := self._sender:
            with _reported():
                sender.journal.add(**entry)
                sender.wake()


def _stored_id(path: Path | None, known: str, run_id: str) -> str:
    """The user may write another id into the file. One that is cut short or garbled is no such choice, and nor is
    `run_id`, which earlier releases put back at every start."""
    with suppress(OSError, ValueError):
        stored = path.read_text().strip() if path else ""
        if re.fullmatch(r"[\w.-]{1,64}", stored, re.ASCII) and not known.startswith(stored) and stored != run_id:
            return stored
    return known


def _missing_key() -> str:
    import wandb

    try:
        return "" if wandb.run or wandb.login(prompt=False, verify=False) else "No W&B key was found. "
    except wandb.errors.AuthenticationError as error:
        return f"The W&B key cannot be used ({error}). "


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(f"W&B failed ({error!r}). Training goes on, and metrics.jsonl has every metric")
