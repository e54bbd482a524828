"""Everything that a run has for W&B, in order, and how much of it has been sent."""

from __future__ import annotations

import json
import math
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

STEP_KEY = "trainer/global_step"
ROLLBACK_KEY = "rollback/to_step"
_COMPUTED = ("loss", "learning_rate", "gradient_norm")
"""What a replayed step repeats exactly, unlike its timings."""


class Journal:
    """An entry has a `time`, which is also its name, and either an `alert` or a `step` with `values` or a `table`.

    Each line of the file has a checksum. A line that fails it is passed over, as `metrics.jsonl` can make up for it.
    """

    def __init__(self, path: Path | None) -> None:
        self._path, self._lock = path, threading.RLock()
        self._entries: list[bytes] = []
        self._unwritten: list[bytes] = []
        self._places: dict[float, int] = {}
        self._curve: dict[int, int] = {}
        self._others: dict[int, set[int]] = {}
        self._latest_time, self._latest_step = 0.0, -1
        self.notes: dict[str, Any] = {}
        self.rows_end = 0
        """How many entries there are up to the last row of history."""
        for line in _lines(path):
            checksum, _, text = line.partition(b" ")
            if checksum == _checksum(text):
                self._take(json.loads(text), text)
        self._inherited = len(self)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return json.loads(self._entries[index])

    def add(self, **entry: Any) -> None:
        """A row that only repeats the one logged for its step is left out."""
        with self._lock:
            if not self._repeats(entry):
                self._latest_time = round(max(time.time(), self._latest_time + 1e-5), 5)
                self._append({"time": self._latest_time, **entry})

    def note(self, **notes: Any) -> None:
        with self._lock:
            if self.notes | notes != self.notes:
                self._append({"notes": notes})

    def add_missing(self, metrics: Path) -> None:
        """Take in the lines of `metrics.jsonl` that a kill, a lost journal or a job without W&B kept out."""
        newest: dict[tuple[int, bool], dict[str, Any]] = {}
        for line in _lines(metrics):
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                values = json.loads(line)
                newest[int(values.pop("step")), "loss" not in values] = values
        for (step, _), values in sorted(newest.items()):
            self.add(step=step, values=values)
        self._inherited = len(self)

    def time_before(self, index: int) -> float | None:
        return self[index - 1]["time"] if index else None

    def after(self, moment: Any) -> int:
        """The index that follows the entry of this time, or 0 if there is none."""
        return self._places.get(round(moment, 5), -1) + 1 if isinstance(moment, float | int) else 0

    def rows_back(self, index: int, rows: int) -> int:
        """The index that lies this many rows of history before `index`."""
        while rows > 0 and index:
            index -= 1
            rows -= "step" in self[index]
        return index

    def after_summary(self, summary: Mapping[str, Any]) -> int:
        """The index of the first entry that a run with this summary lacks. A summary has its last row's time."""
        step = summary.get(STEP_KEY)
        if (known := self.after(summary.get("_timestamp"))) or not isinstance(step, int):
            return known
        # Its rows did not come from this journal, so only their steps can be compared.
        for index in reversed(range(self._inherited)):
            entry = self[index]
            if "loss" in entry.get("values", ()) and (
                entry["step"] < step or (entry["step"], entry["values"]["loss"]) == (step, summary.get("loss"))
            ):
                return index + 1
        return 0

    def _repeats(self, entry: dict[str, Any]) -> bool:
        if "step" not in entry or ROLLBACK_KEY in entry.get("values", ()):
            return False
        mark = _fingerprint(entry)
        return mark == self._curve.get(entry["step"]) or mark in self._others.get(entry["step"], ())

    def _take(self, entry: dict[str, Any], text: bytes) -> None:
        if "notes" in entry:
            self.notes = self.notes | entry["notes"]
            return
        self._places[entry["time"]] = len(self)
        self._entries.append(text)
        if "step" not in entry:
            return
        self.rows_end, step, values = len(self), entry["step"], entry.get("values", ())
        if ROLLBACK_KEY in values:
            self._forget_after(step)
        elif "loss" in values:
            if step in self._curve:  # It came out otherwise this time, so what followed it is outdated too.
                self._forget_after(step)
            self._curve[step] = _fingerprint(entry)
        else:
            self._others.setdefault(step, set()).add(_fingerprint(entry))
        self._latest_step = max(self._latest_step, step)

    def _forget_after(self, step: int) -> None:
        for later in range(step + 1, self._latest_step + 1):
            self._curve.pop(later, None)
            self._others.pop(later, None)
        self._latest_step = step

    def _append(self, entry: dict[str, Any]) -> None:
        text = json.dumps(entry, default=float).encode()
        self._take(entry, text)
        if self._path is None:
            return
        # A line starts with its break, which parts it from one that a kill or a full disk cut short.
        self._unwritten.append(b"\n" + _checksum(text) + b" " + text)
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                while self._unwritten and file.write(self._unwritten[0]) == len(self._unwritten[0]):
                    del self._unwritten[0]


def _lines(path: Path | None) -> Iterator[bytes]:
    if path is not None:
        with suppress(OSError), path.open("rb") as file:
            yield from (line.rstrip(b"\n") for line in file)


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)


def _fingerprint(entry: dict[str, Any]) -> int:
    values = entry.get("values") or {"table": entry.get("table")}
    if "loss" in values:
        values = {name: value for name, value in values.items() if name.startswith(_COMPUTED)}
    # `metrics.jsonl` has null for what is not finite.
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
    return hash(json.dumps(finite, sort_keys=True, default=float))
