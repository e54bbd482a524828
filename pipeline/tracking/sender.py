"""The thread that sends a journal to the W&B server, or to offline segments for as long as that cannot be."""

from __future__ import annotations

import itertools
import logging
import math
import secrets
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from datamodules.core.redaction import without_secrets
from pipeline.tracking.artifacts import LINKS_NAME, CheckpointUploads
from pipeline.tracking.journal import STEP_KEY, Journal

log = logging.getLogger("vidlang")

_START_SECONDS = 5
"""For which a job waits for the run to open. The client starts processes, whose pipes a forked loader would hold."""
_REQUEST_SECONDS, _INIT_SECONDS, _FINISH_SECONDS = 10, 30, 15
_CHECK_SECONDS = 60
"""Between two questions to the server: whether it is back, or which rows it has."""
_STALLED_CHECKS = 10
_LAG_SECONDS = 5
"""That a server may take to show rows which it has accepted."""
_CLOSING_SECONDS, _PREEMPTED_SECONDS = (80, 120), (5, 30)
"""Until the server is given up, and until the job ends in any case."""
_ALERTED_KEY, _ROW_KEY = "_last_alert", "_row"


@dataclass(frozen=True)
class _Ending:
    failed: bool
    preempted: bool
    online_until: float


class Sender:
    """The journal's notes hold the run's `id`, `project` and `entity`, the time up to which the server or a whole
    offline segment has it (`sent`), and the time at which each such segment ends (`segments`)."""

    def __init__(
        self, folder: Path, journal: Journal, options: dict[str, Any], online: bool, on_new_id: Callable[[str], None]
    ) -> None:
        self.journal, self.checkpoints = journal, CheckpointUploads(folder / "wandb")
        self._folder, self._options, self._on_new_id = folder, options, on_new_id
        self._next_try = 0.0 if online else math.inf
        self._failures = 0
        self._ending: _Ending | None = None
        self._run: Any = None
        self._done = False
        self._said: set[str] = set()
        self._started, self._work_came = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="wandb-sender", daemon=True)

    def start(self) -> None:
        self._thread.start()
        self._started.wait(_START_SECONDS)

    def wake(self) -> None:
        self._work_came.set()

    def close(self, failed: bool, preempted: bool) -> None:
        online_seconds, seconds = _PREEMPTED_SECONDS if preempted else _CLOSING_SECONDS
        if not preempted and self._next_try < math.inf:
            self._next_try = 0.0
        self._ending = _Ending(failed, preempted, time.monotonic() + online_seconds)
        self.wake()
        self._thread.join(seconds)
        if not self._done:
            log.warning(
                f"W&B may lack the last {len(self.journal) - self._sent} rows and alerts. "
                "They are kept in the run's folder, and the same command sends them"
            )
        elif segments := [path.parent for path in self._segments() if not _marker(path).exists()]:
            command = shlex.join(["wandb", "sync", *map(str, segments)])
            say = log.warning if self._next_try < math.inf else log.info
            step = self.journal[self.journal.rows_end - 1]["step"] if self.journal.rows_end else 0
            say(f"What W&B logged offline, up to step {step}, is not on the server. To upload it, run: {command}")

    def _work(self) -> None:
        broken = False
        while not self._done:
            was_ending = self._ending is not None
            if self._can_go_online():
                if not self._attempt(self._send_online):
                    self._failures += 1
                    pause = 0 if self._failures <= 1 else _CHECK_SECONDS * 2 ** min(self._failures - 2, 6)
                    self._next_try = time.monotonic() + pause
            elif self._attempt(self._send_offline):
                broken = False
            elif not broken:  # A fresh client may do better.
                broken = True
            else:
                self._started.set()
                if was_ending:
                    return
                self._rest_until(time.monotonic() + _CHECK_SECONDS)

    def _attempt(self, session: Callable[[], None]) -> bool:
        import wandb

        try:
            wandb.setup(wandb.Settings(silent=True))
            session()
        except Exception as error:
            self.checkpoints.abandon()
            if "previously created and deleted" in str(error) and not wandb.setup().settings.sweep_id:
                self._replace_id()
            elif not isinstance(error, TimeoutError):
                self._warn_once("failure", f"W&B failed ({error!r}). Training goes on, and no metric is lost")
            with suppress(Exception):
                _finish(self._run, _Ending(failed=True, preempted=False, online_until=0), _FINISH_SECONDS)
            # The client's process may have died, and else holds the id as in use. A caller's own run lives there too.
            if wandb.run is None:
                with suppress(Exception, SystemExit):
                    wandb.teardown(exit_code=1)
            return False
        return True

    def _can_go_online(self) -> bool:
        import wandb

        now = time.monotonic()
        if now < self._next_try or (self._ending and now > self._ending.online_until):
            return False
        try:
            wandb.setup(wandb.Settings(silent=True))
            wandb.Api(timeout=_REQUEST_SECONDS)  # It has the server check the key, and unlike `init` leaves nothing.
        except Exception as error:
            self._next_try = time.monotonic() + _CHECK_SECONDS
            self._warn_once("outage", f"The W&B server cannot be used ({error}). W&B logs offline until it can")
            return False
        return True

    def _send_online(self) -> None:
        run = self._open("online")
        summary = {key: run.summary.get(key) for key in ("_timestamp", STEP_KEY, "loss", _ALERTED_KEY)}
        # The client may send a row's summary ahead of the row, and be killed in between.
        rows, last_row = _rows_held(run.path) if summary["_timestamp"] else 0, run.summary.get(_ROW_KEY)
        lacking = last_row + 1 - rows if isinstance(last_row, int) and rows is not None else 0
        numbers = None if rows is None else itertools.count(rows)
        first = position = self.journal.rows_back(self.journal.after_summary(summary), lacking)
        self._confirm(first, project=run.project, entity=run.entity)
        self._supersede(first)
        self._said.discard("outage")
        log.info(f"W&B run: {run.url}")
        self._started.set()
        alerted, stalls, next_check = self.journal.after(summary[_ALERTED_KEY]), 0, time.monotonic() + _CHECK_SECONDS
        while True:
            ending = self._ending
            position = self._feed(run, position, alerted, numbers)
            self.checkpoints.send_next(run)
            if ending and (not self.checkpoints or time.monotonic() > ending.online_until):
                break
            if time.monotonic() > next_check:
                before, now = self._sent, self._ask(run.path)
                stalls = stalls + 1 if now == before < self.journal.rows_end else 0
                if stalls >= _STALLED_CHECKS:  # After some refusals the client stops sending, and tells nobody.
                    raise ConnectionError("the server answers, and rows do not reach it")
                next_check = time.monotonic() + _CHECK_SECONDS
            self._pause()
        path, rows_end = run.path, self.journal.rows_end
        _finish(run, ending, _FINISH_SECONDS)
        self.checkpoints.wait(_REQUEST_SECONDS)
        self.checkpoints.abandon()
        deadline = time.monotonic() + _LAG_SECONDS
        while rows_end > first and (arrived := self._ask(path)) is not None and arrived < rows_end:
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_LAG_SECONDS / 10)
        self._confirm(position)
        self._done = not self.checkpoints
        self._next_try = time.monotonic() + _CHECK_SECONDS

    def _send_offline(self) -> None:
        self._supersede(math.inf)
        run = self._open("offline")
        segment, position = Path(run.settings.sync_dir), self._sent
        self._started.set()
        while True:
            ending = self._ending
            position = self._feed(run, position)
            if self._can_go_online():
                ending = None
                break
            if ending:
                self.checkpoints.leave_in(run, segment)
                break
            self._pause()
        _finish(run, ending, None)
        end = self.journal.time_before(position)
        self.journal.note(sent=end, segments=self.journal.notes.get("segments", {}) | {segment.name: end})
        self._done = ending is not None

    def _open(self, mode: Literal["online", "offline"]) -> Any:
        import wandb

        notes = self.journal.notes
        # The client records the command line with the host's description.
        private: dict[str, Any] = {"x_disable_meta": True} if any(without_secrets(a) != a for a in sys.argv) else {}
        run = self._run = wandb.init(
            id=notes["id"],
            project=notes["project"],
            entity=notes.get("entity"),
            resume="allow",  # Offline too, or each segment's `_step` would start at 0 when it is synced.
            mode=mode,
            dir=self._folder,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                use_dot_wandb=False,
                init_timeout=_INIT_SECONDS,
                finish_timeout=_FINISH_SECONDS if mode == "online" else 0,
                finish_timeout_raises=True,
                **private,
            ),
            **self._options,
        )
        # W&B's own step must only grow, which that of training does not after a rollback.
        run.define_metric("*", step_metric=STEP_KEY)
        return run

    def _feed(self, run: Any, position: int, alerted: int = 0, numbers: Iterator[int] | None = None) -> int:
        """Hand the client the entries from `position` on, but for alerts before `alerted`. Returns their end."""
        import wandb

        end = len(self.journal)
        for index in range(position, end):
            entry = self.journal[index]
            if "step" in entry:
                values = entry.get("values", {})
                if table := entry.get("table"):
                    values = {table["name"]: wandb.Table(table["columns"], table["cells"])}
                number = {_ROW_KEY: next(numbers)} if numbers else {}
                run.log({**values, **number, STEP_KEY: entry["step"], "_timestamp": entry["time"]})
            elif index >= alerted:
                # The server drops a title that it has seen within the wait, and the client takes 0 for a minute.
                run.alert(**entry["alert"], wait_duration=timedelta(milliseconds=1))
                run.summary[_ALERTED_KEY] = entry["time"]
        return end

    def _ask(self, path: str) -> int | None:
        """How many entries the server has, if it says."""
        import wandb

        try:
            summary = wandb.Api(timeout=_REQUEST_SECONDS).run(path).summary_metrics
        except Exception as error:
            if self._ending is None:
                self._warn_once("outage", f"The W&B server does not answer ({error}). Rows wait until it does")
            return None
        self._said.discard("outage")
        self._confirm(max(self.journal.after_summary(summary), self._sent))
        return self._sent

    @property
    def _sent(self) -> int:
        return self.journal.after(self.journal.notes.get("sent"))

    def _confirm(self, count: int, **notes: Any) -> None:
        if count > self._sent:
            self._failures = 0
        self.journal.note(sent=self.journal.time_before(count), **notes)

    def _segments(self) -> list[Path]:
        """The logs of this run's offline segments. An evaluation may have left others in the same folder."""
        ids = {self.journal.notes["id"], *self.journal.notes.get("former_ids", ())}
        logs = self._folder.absolute().glob("wandb/offline-run-*/run-*.wandb")
        return sorted(path for path in logs if path.stem.removeprefix("run-") in ids)

    def _supersede(self, start: float) -> None:
        """Mark as synced the segments whose rows are now sent again, as `wandb sync` would append them a second time.

        Those are the ones that reach `start`, and those whose end is not known, such as a killed job's.
        """
        ends = self.journal.notes.get("segments", {})
        for path in self._segments():
            end = self.journal.after(ends.get(path.parent.name))
            with suppress(OSError):
                if not end or end >= start:
                    _marker(path).touch()
            if _marker(path).exists():
                shutil.rmtree(path.parent / LINKS_NAME, ignore_errors=True)

    def _replace_id(self) -> None:
        old, new = self.journal.notes["id"], secrets.token_hex(6)
        log.warning(f"The W&B run {old} was deleted on the server, so its history goes to a new run, {new}")
        self._on_new_id(new)
        self._failures = 0

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning(message)

    def _pause(self) -> None:
        self._work_came.wait(min(0.1 if self.checkpoints and self._ending else 1, _CHECK_SECONDS))
        self._work_came.clear()

    def _rest_until(self, moment: float) -> None:
        while self._ending is None and time.monotonic() < moment:
            self._pause()


def _rows_held(path: str) -> int | None:
    """The length of the server's history, if it says."""
    import wandb

    with suppress(Exception):
        return int(wandb.Api(timeout=_REQUEST_SECONDS).run(path).historyLineCount)
    return None


def _finish(run: Any, ending: _Ending | None, seconds: float | None) -> None:
    """In a thread, because the client's own limit does not start while it is retrying an alert."""
    outcome: Future[None] = Future()

    def finish() -> None:
        try:
            if ending and ending.preempted:
                run.mark_preempting()
            # With status 0, the server takes even a preempted run for finished.
            outcome.set_result(run.finish(int(bool(ending and (ending.failed or ending.preempted)))))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=finish, daemon=True).start()
    outcome.result(seconds)


def _marker(segment_log: Path) -> Path:
    return segment_log.with_suffix(".wandb.synced")
