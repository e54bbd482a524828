"""One rank's trial of one check, watched from outside its process."""

import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from datamodules.core.errors import VidlangError
from pipeline.doctor.checks import Check, Failed, Outcome, Skipped, Trial
from pipeline.doctor.children import Child

_STACK_SECONDS = 0.3


class RunningTrial:
    def __init__(self, check: Check, trial: Callable[..., Trial], log: Path) -> None:
        """`trial` lacks only `doing`."""

        def run(pipe: Connection) -> None:
            pipe.send(_outcome_of(check, trial(doing=pipe.send)))
            if check.joint:
                pipe.poll(None)  # Leaving would break the connections of ranks that have yet to finish.

        self._child = Child(run, log)
        self._began: list[str] = []
        self._cut: tuple[float, str] | None = None

    def cut_short(self, reason: str) -> None:
        if self._cut is None:
            self._child.print_stack()
            self._cut = time.monotonic() + _STACK_SECONDS, reason

    def outcome(self) -> Outcome | None:
        ending = self._child.ending()
        for message in self._child.messages():
            if isinstance(message, Outcome):
                return self._failure(message.detail, len(self._began)) if message.status == "failed" else message
            self._began.append(message)
        if self._cut:
            return self._failure(self._cut[1], len(self._began)) if time.monotonic() > self._cut[0] else None
        return self._failure(f"its process {ending}", -1) if ending else None

    def end(self) -> None:
        self._child.end()

    def _failure(self, reason: str, progress: int) -> Outcome:
        place = f" (while {self._began[-1]})" if self._began and self._began[-1] else ""
        return Outcome("failed", reason + place, progress=progress, log=self._child.printed())


def _outcome_of(check: Check, trial: Trial) -> Outcome:
    try:
        finding = check.run(trial)
    except Skipped as reason:
        return Outcome("skipped", str(reason))
    except Failed as error:
        trial.doing("")  # Its reason says where.
        return Outcome("failed", str(error))
    except VidlangError as error:
        return Outcome("failed", str(error))
    except Exception as error:
        traceback.print_exc()
        return Outcome("failed", f"{type(error).__name__}: {error}".strip().splitlines()[0])
    return Outcome("ok", finding.summary, finding.figures, finding.facts)
