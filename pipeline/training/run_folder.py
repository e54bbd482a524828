"""The run folder: `config.yaml`, `metrics.jsonl`, `skipped.jsonl`, the run's id, and a lock. Rank 0 owns it."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from datamodules.errors import UserError
from datamodules.files import make_writable_folder, publish
from datamodules.shards import storage

log = logging.getLogger("vidlang")

FORMAT_VERSION = 1
CONFIG_NAME, METRICS_NAME, SKIPPED_NAME, ID_NAME = "config.yaml", "metrics.jsonl", "skipped.jsonl", "wandb_id"
_LOCK_PATIENCE_SECONDS = 3  # A job that was just killed may take a moment to let go.


def checkpoint_location(location: str) -> str:
    """Where the run at `location` keeps its checkpoints. Any other folder is taken to hold them itself."""
    config = None if storage.is_remote(location) else RunFolder(Path(location)).read_config()
    if config and config["checkpoint"]["folder"]:
        return config["run"]["checkpoints"]
    inside = storage.join(location, "checkpoints")
    return inside if storage.exists(inside) else location


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock: it works over NFS, dies with its process, and is not inherited by loader workers."""
        make_writable_folder(self.path)
        with (self.path / ".lock").open("a+") as file:
            deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
            while not _try_lock(file.fileno()):
                if time.monotonic() > deadline:
                    file.seek(0)
                    raise UserError(f"another job ({file.read()}) is using {self.path}; stop it, or use another --out")
                time.sleep(0.1)
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}")
            file.flush()
            yield

    def read_config(self) -> dict[str, Any] | None:
        path = self.path / CONFIG_NAME
        if not path.is_file():
            return None
        try:
            config = yaml.safe_load(path.read_bytes())
            version = config["run"]["version"] if config["run"]["format"] == "vidlang-run" else None
        except (yaml.YAMLError, KeyError, TypeError):
            version = None
        if version is None:
            raise UserError(f"{path} was not written by a run; use another folder")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, newer than this vidlang reads; upgrade vidlang")
        return config

    def write_config(self, recipe: dict[str, Any], facts: dict[str, Any]) -> None:
        config = recipe | {"run": {"format": "vidlang-run", "version": FORMAT_VERSION, **facts}}
        publish(self.path / CONFIG_NAME, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def run_id(self, from_checkpoint: str | None) -> str:
        path = self.path / ID_NAME
        run_id = from_checkpoint or (path.read_text().strip() if path.is_file() else secrets.token_hex(6))
        publish(path, run_id + "\n")
        return run_id

    def rewind(self, step: int, position: int) -> dict[tuple[int, str], str]:
        """Forget the metrics after `step`, and return the recorded skips from `position` on, to be replayed."""
        self._keep(METRICS_NAME, lambda line: line["step"] <= step)
        skips = self._keep(SKIPPED_NAME, lambda line: "position" in line or line["step"] <= step)
        return {(s["position"], s["key"]): s["reason"] for s in skips if s.get("position", -1) >= position}

    def append(self, name: str, fields: dict[str, Any]) -> None:
        valid = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
        with (self.path / name).open("a") as file:
            file.write(json.dumps(valid) + "\n")

    def _keep(self, name: str, wanted: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
        path = self.path / name
        # A kill can cut the last line short, and such a line has no end.
        whole_lines = path.read_text().split("\n")[:-1] if path.is_file() else []
        try:
            kept = [line for line in map(json.loads, filter(str.strip, whole_lines)) if wanted(line)]
        except (ValueError, KeyError) as error:
            raise UserError(f"{path} is damaged ({error}); remove the bad line or move the file away") from error
        publish(path, "".join(json.dumps(line) + "\n" for line in kept))
        return kept


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        log.warning(f"this file system has no locks ({error.strerror}), so nothing keeps a second job out of the run")
    return True
