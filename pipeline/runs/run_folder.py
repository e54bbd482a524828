"""The run folder: its recipe, its metrics and skips, and a lock. Rank 0 owns it. Nothing here imports torch."""

from __future__ import annotations

import errno
import fcntl
import itertools
import json
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, publish, published
from datamodules.io import storage
from pipeline.runs.journal import EVENTS_NAME, Journal, append_line, parse_line

log = logging.getLogger("vidlang")

FORMAT_VERSION = 1
CONFIG_NAME, METRICS_NAME, SKIPPED_NAME, ID_NAME = "config.yaml", "metrics.jsonl", "skipped.jsonl", "wandb_id"
CHOICES_NAME, LOCK_NAME, ASIDE_NAME = "choices.json", ".lock", "set-aside"
_LOCK_PATIENCE_SECONDS = 3  # A job that was just killed may take a moment to let go.
_MOST_UNWRITTEN_LINES = 100_000

KnownSkips = dict[tuple[int, str], str]


def checkpoint_location(location: str) -> str:
    """Where the run at `location` keeps its checkpoints. Any other folder is taken to hold them itself."""
    config = None if storage.is_remote(location) else RunFolder(Path(location)).read_config()
    if config and config["checkpoint"]["folder"]:
        return config["run"]["checkpoints"]
    inside = storage.join(location, "checkpoints")
    return inside if storage.exists(inside) else location


def require_on_disk(out: str | os.PathLike[str]) -> None:
    if storage.is_remote(os.fspath(out)):
        raise UserError("--out must be a folder on disk; keep checkpoints at a URL with --checkpoint.folder URL")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.journal = path, Journal(path)
        self._unwritten: dict[str, list[bytes]] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock: it works over NFS, dies with its process, and is not inherited by loader workers."""
        make_writable_folder(self.path)
        with (self.path / LOCK_NAME).open("a+", errors="replace") as file:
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

    def is_locked(self) -> bool:
        """By another process. Asking from the one that holds the lock would release it."""
        try:
            with (self.path / LOCK_NAME).open("rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            return error.filename is None
        except OSError:
            pass
        return False

    def show_life(self) -> None:
        """For `vidlang status` on a host that the lock does not reach."""
        with suppress(OSError):
            os.utime(self.path / LOCK_NAME)

    def read_config(self) -> dict[str, Any] | None:
        path = self.path / CONFIG_NAME
        if not path.is_file():
            return None
        try:
            config = yaml.safe_load(path.read_bytes())
            run, _ = config["run"], config["checkpoint"]["folder"]
            is_ours = run["format"] == "vidlang-run" and isinstance(run["checkpoints"], str)
            is_newer = run["version"] > FORMAT_VERSION
        except (yaml.YAMLError, KeyError, TypeError, ValueError):
            is_ours = False
        if not is_ours:
            raise UserError(f"{path} is damaged, or was not written by a run; move it away, or use another folder")
        if is_newer:
            raise UserError(f"{path} has format version {run['version']}, newer than this one reads; upgrade vidlang")
        return config

    def write_config(self, recipe: dict[str, Any], facts: dict[str, Any]) -> None:
        config = recipe | {"run": {"format": "vidlang-run", "version": FORMAT_VERSION, **facts}}
        publish(self.path / CONFIG_NAME, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def run_ids(self) -> list[str]:
        """What this folder calls its run. It is said in several places, so that one damaged file loses nothing."""
        ids = [line["run_id"] for line in self.journal.read() if isinstance(line.get("run_id"), str)]
        with suppress(OSError):  # The only place in a run that has no journal yet.
            ids += (self.path / ID_NAME).read_text(errors="replace").split()[:1]
        return ids

    def rewind(self, step: int, position: int) -> KnownSkips:
        """Set the metrics after `step` aside, and return the recorded skips from `position` on, to be replayed."""
        self._unwritten.clear()
        skips = self._keep(SKIPPED_NAME, lambda line: "position" in line or line["step"] <= step)
        self._keep(METRICS_NAME, lambda line: line["step"] <= step)
        return {(s["position"], s["key"]): s["reason"] for s in skips if s.get("position", -1) >= position}

    def append(self, name: str, fields: dict[str, Any]) -> None:
        """A line that cannot be written waits for the next, so that a full disk does not end the job unsaved."""
        valid = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
        waiting, line = self._unwritten.setdefault(name, []), json.dumps(valid).encode()
        is_first = not waiting
        if len(waiting) < _MOST_UNWRITTEN_LINES:
            waiting.append(line)
        try:
            while waiting:
                _append_whole(self.path / name, waiting[0])
                del waiting[0]
        except OSError as error:
            if is_first:
                log.warning(f"could not write to {self.path / name} ({error.strerror}); its lines wait in memory")

    def start_over(self) -> None:
        names = (CONFIG_NAME, METRICS_NAME, SKIPPED_NAME, CHOICES_NAME, ID_NAME, "wandb", EVENTS_NAME)
        if old := [self.path / name for name in names if (self.path / name).exists()]:
            places = (self.path / ASIDE_NAME / f"run.{number}" for number in itertools.count(1))
            (place := next(place for place in places if not place.exists())).mkdir(parents=True)
            for path in old:
                path.rename(place / path.name)
            log.info(f"starting over; the earlier run's files are in {place}")

    def _keep(self, name: str, wanted: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
        path = self.path / name
        *whole, cut = path.read_bytes().split(b"\n") if path.is_file() else [b""]  # A kill can cut the last line short.
        kept, kept_lines, dropped = [], [], [cut] if cut else []
        for number, line in enumerate(whole, 1):
            if (fields := parse_line(line)) is None or (name == SKIPPED_NAME and not _is_skip(fields)):
                if line.strip() and name == SKIPPED_NAME:  # Without it, a replacement might not be replayed.
                    raise UserError(f"line {number} of {path} is damaged; remove that line, or move the file away")
                if line.strip():
                    log.warning(f"line {number} of {path} is damaged; it is moved to {self.path / ASIDE_NAME / name}")
                    dropped.append(line)
            elif wanted(fields):
                kept.append(fields)
                kept_lines.append(line + b"\n")
            else:
                dropped.append(line)
        if dropped:
            (self.path / ASIDE_NAME).mkdir(exist_ok=True)
            append_line(self.path / ASIDE_NAME / name, b"\n".join(dropped))
        if dropped or not path.exists():
            with published(path) as file:
                file.writelines(kept_lines)
        return kept


def _is_skip(line: dict[str, Any]) -> bool:
    of_a_record = isinstance(line.get("position"), int) and isinstance(line.get("key"), str)
    return "reason" in line and (of_a_record or line.keys() == {"step", "reason", "keys"})


def _append_whole(path: Path, line: bytes) -> None:
    """Or not at all."""
    with path.open("ab", buffering=0) as file:
        start = file.tell()
        if file.write(line + b"\n") <= len(line):
            file.truncate(start)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        log.warning(f"this file system has no locks ({error.strerror}), so nothing keeps a second job out of the run")
    return True
