"""Weights & Biases: one run across restarts, which never prompts and never stops training."""

from __future__ import annotations

import json
import logging
import netrc
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from datamodules.shards import storage
from pipeline.config.sections import WandbConfig

log = logging.getLogger("vidlang")

STEP_KEY = "trainer/global_step"
ID_NAME = "wandb_id"
_EXAMPLES = 50
_INIT_SECONDS = 60
_FINISH_SECONDS = 120
_PREEMPTED_SECONDS = 15


def has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class Tracker:
    """Does nothing until opened, which only rank 0 does."""

    def __init__(self, config: WandbConfig) -> None:
        self._config = config
        self._run: Any = None

    def open(self, folder: Path, run_id: str, recipe: dict[str, Any]) -> None:
        self._attempt(lambda: (folder / ID_NAME).write_text(f"{run_id}\n"))
        mode = os.environ.get("WANDB_MODE", "online") if self._config.mode == "auto" else self._config.mode
        if mode == "disabled":
            return
        why = ""
        if mode not in ("offline", "dryrun") and not has_key():
            mode, why = "offline", "No W&B key was found. "
        if mode not in ("offline", "dryrun") and not self._attempt(
            lambda: self._start("online", folder, run_id, recipe)
        ):
            mode, why = "offline", "The W&B server cannot be used. "
        if mode in ("offline", "dryrun") and self._attempt(lambda: self._start("offline", folder, run_id, recipe)):
            log.info(f"{why}W&B logs offline; upload later with `wandb sync {folder}/wandb/offline-run-*`")

    def log(self, step: int, values: dict[str, Any]) -> None:
        # W&B's own step must only grow, so it would drop the steps that a continued run replays.
        if self._run is not None and not self._attempt(lambda: self._run.log({**values, STEP_KEY: step})):
            self._run = None

    def log_examples(self, step: int, name: str, rows: list[dict[str, Any]]) -> None:
        """A table of some of the rows, evenly spread. Every cell is text."""

        def table() -> None:
            import wandb

            shown = rows[:: -(-len(rows) // _EXAMPLES)]
            cells = [
                [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in row.values()] for row in shown
            ]
            self.log(step, {name: wandb.Table(list(rows[0]), cells)})

        if self._run is not None and rows:
            self._attempt(table)

    def log_checkpoint(self, location: str, step: int) -> None:
        run = self._run

        def upload() -> None:
            import wandb

            artifact = wandb.Artifact(f"checkpoint-{run.id}", "model", metadata={"step": step, "location": location})
            if not storage.is_remote(location):
                artifact.add_dir(location, skip_cache=True)
            run.log_artifact(artifact, aliases=["latest", f"step-{step}"])

        if run is not None and self._config.log_checkpoints:
            self._attempt(upload)

    def alert(self, title: str, text: str, severe: bool = False) -> None:
        run = self._run
        if run is not None:
            self._attempt(lambda: run.alert(title[:64], text[:4096], "ERROR" if severe else "WARN", 0))

    def rewind(self, step: int) -> None:
        """The run went back to `step`, so later steps come again with other values."""
        self.log(step, {"trainer/rolled_back": 1})

    def close(self, failed: bool, preempted: bool = False) -> None:
        run, self._run = self._run, None
        if run is not None:
            if preempted:
                self._attempt(run.mark_preempting)
            # In a thread, because finishing waits for ever on a server that has gone away.
            finishing = threading.Thread(target=self._attempt, args=(lambda: run.finish(int(failed)),), daemon=True)
            finishing.start()
            finishing.join(_PREEMPTED_SECONDS if preempted else _FINISH_SECONDS)

    def _start(self, mode: Literal["online", "offline"], folder: Path, run_id: str, recipe: dict[str, Any]) -> None:
        import wandb

        config = self._config
        run = wandb.init(
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=folder,
            project=config.project or os.environ.get("WANDB_PROJECT", "vidlang"),
            entity=config.entity,
            name=config.name or os.environ.get("WANDB_NAME", folder.name),
            group=config.group,
            config=recipe,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, init_timeout=_INIT_SECONDS),
        )
        run.define_metric("*", step_metric=STEP_KEY)
        self._run = run
        if mode == "online":
            log.info(f"W&B run: {run.url}")

    @staticmethod
    def _attempt(action: Callable[[], object]) -> bool:
        try:
            action()
        except Exception as error:
            log.warning(f"W&B failed ({error!r}). Training goes on, and metrics.jsonl has every metric")
            return False
        return True
