"""`events.jsonl`: what has happened to a run, over all its jobs. Nothing here imports torch, or stops a job."""

from __future__ import annotations

import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

log = logging.getLogger("vidlang")

EVENTS_NAME = "events.jsonl"
Event = Literal[
    "started", "saved", "rollback", "diverged", "outage", "stall", "at_chance", "stopped", "finished", "failed"
]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / EVENTS_NAME

    def add(self, event: Event, step: int, message: str = "", **facts: Any) -> None:
        """The fact `checkpoint` is the step from which the run would now continue, or 0 for none."""
        line = {"time": round(time.time(), 3), "event": event, "step": step, "message": message, **facts}
        try:
            append_line(self.path, json.dumps(line).encode())
        except OSError as error:
            log.warning(f"could not write to {self.path}: {error.strerror}")

    def read(self) -> list[dict[str, Any]]:
        """Without the lines that are damaged."""
        with suppress(FileNotFoundError, NotADirectoryError):
            lines = map(parse_line, self.path.read_bytes().splitlines())
            return [line for line in lines if line and {"time", "event", "message"} <= line.keys()]
        return []

    def latest(self, fact: str) -> Any:
        return next((line[fact] for line in reversed(self.read()) if fact in line), None)


def parse_line(line: bytes) -> dict[str, Any] | None:
    """None unless it is an object with a step, as every line that a run writes is."""
    try:
        fields = json.loads(line)
    except ValueError:
        return None
    return fields if isinstance(fields, dict) and isinstance(fields.get("step"), int) else None


def append_line(path: Path, line: bytes) -> None:
    """On a line of its own, also after one that a kill or a full disk cut short."""
    with path.open("a+b") as file:
        is_cut = (end := file.tell()) and os.pread(file.fileno(), 1, end - 1) != b"\n"
        file.write(b"\n" * bool(is_cut) + line + b"\n")
