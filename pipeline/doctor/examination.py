"""Running the checks on all ranks within a time limit, whichever of them hang or die.

Each process that a launcher started is an examiner. Without a launcher, one examiner has all the host's ranks. An
examiner only forks trials and watches the clock. Rank 0's leads: for each check it posts an order with a time limit,
and waits no longer than that for the answers. A deputy, on another host if there is one, keeps a copy of the answers,
and reports in its place if it falls silent.
"""

from __future__ import annotations

import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from datamodules.core.errors import UserError
from datamodules.io import storage
from datamodules.workers.parallel import available_cores
from pipeline.doctor import board
from pipeline.doctor.checks import DEVICES, SAVE, Check, Outcome, Trial
from pipeline.doctor.children import within
from pipeline.doctor.trials import RunningTrial

log = logging.getLogger("vidlang")

_TICK_SECONDS = 0.02
_ANSWER_SECONDS = 3.0
"""For an answer to arrive after its trial's time is up."""
_STRAGGLER_SECONDS = 5.0
"""After one rank has failed a joint check, the time that the others get to end by themselves."""
_ROLL_CALL_SECONDS = 45.0
_CLEANING_SECONDS = 10.0
_MOST_SHARES = 3
"""No check gets more than this many times the seconds that are kept for it."""


@dataclass(frozen=True)
class Settings:
    deadline: float
    """By `time.monotonic`."""
    accelerator: str = "auto"
    devices: int | None = None
    shards: str | None = None
    save_folder: str | None = None
    """None is a temporary folder, which serves only one host."""


@dataclass
class Results:
    reporter: int
    """The rank that holds these."""
    world_size: int
    hosts: dict[int, str]
    outcomes: dict[str, dict[int, Outcome]]
    """By check and rank."""
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Order:
    number: int
    """Of the check. One beyond the last says that the report is out."""
    seconds: float = 0
    members: list[int] = field(default_factory=list)
    save_location: str = ""
    is_broken: bool = False
    """Whether some member has dropped out of this joint check, so that the others wait in vain."""


def examine(checks: Sequence[Check], settings: Settings, deliver: Callable[[Results], None]) -> None:
    """Every rank makes this call, before it has used CUDA. One of them gets its `deliver` called."""
    with ExitStack() as stack:
        scratch = Path(tempfile.mkdtemp(prefix="vidlang-doctor-"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        examiner = _Examiner(checks, settings, scratch)
        stack.enter_context(examiner.noting_signals())
        stack.callback(examiner.close)
        examiner.run(deliver)


class _Examiner:
    def __init__(self, checks: Sequence[Check], settings: Settings, scratch: Path) -> None:
        self.checks, self.settings, self.scratch = checks, settings, scratch
        self.board: board.Board | None = None
        self.trials: dict[int, RunningTrial] = {}
        self.order, self.stopped_by, self.deputy_has_left = _Order(-1), "", False
        if "RANK" in os.environ:
            self.ranks = [int(os.environ["RANK"])]
            self.world_size, self.local_size = (int(os.environ.get(n, 1)) for n in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
            if settings.devices not in (None, self.local_size):
                raise UserError(
                    f"--devices is {settings.devices} and the launcher started {self.local_size} on this host; "
                    "make them agree"
                )
        else:
            self.world_size = self.local_size = self._devices()
            self.ranks = list(range(self.world_size))
        self.deputy = self.local_size if self.local_size < self.world_size else 1
        host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.results = Results(
            self.ranks[0], self.world_size, dict.fromkeys(self.ranks, host), {c.name: {} for c in checks}
        )
        self.silent: set[int] = set()
        if len(self.ranks) < self.world_size:
            rank = self.ranks[0]
            answers = [f"answers/{other}" for other in range(self.world_size) if other != rank]
            watched = answers if rank == 0 else ["orders", *answers] if rank == self.deputy else ["orders"]
            self.board = board.Board(watched, rank == 0, scratch / "board.log")
            self._post({"host": host})

    def _devices(self) -> int:
        asked = self.settings.devices
        if self.settings.accelerator == "cpu":
            return asked or 1
        try:
            gpus = within(min(20, self._left / 10), torch.cuda.device_count, self.scratch / "count.log")
        except OSError:
            return asked or 1  # The first check meets the same fault, and reports it.
        if gpus and (asked or 0) > gpus:
            raise UserError(f"--devices is {asked} and this host shows {gpus} GPUs; use --devices {gpus}")
        return asked or gpus or 1

    def run(self, deliver: Callable[[Results], None]) -> None:
        if self.ranks[0] != 0:
            if self._follow() or self.ranks[0] != self.deputy:
                return
            self._lose_board()
        self._lead()
        deliver(self.results)
        if self.board:
            self._give(_Order(len(self.checks)))
            # This process may host the store, and the deputy must not take its end for a failure.
            self._wait(_ANSWER_SECONDS, lambda: self.deputy_has_left or self.deputy in self.silent, stoppable=False)

    def _follow(self) -> bool:
        """Obey orders until the report is out. False if the leader falls silent first."""
        done, patience = -1, _ROLL_CALL_SECONDS * 2
        while True:
            self._wait(min(patience, self._left), lambda: self.order.number > done or self._is_cut_off)  # noqa: B023
            if self.stopped_by and self.order.number == done:
                self._wait(_CLEANING_SECONDS, lambda: self.order.number > done or self._is_cut_off, stoppable=False)  # noqa: B023
            if self.order.number == done:
                return False
            done, began = self.order.number, time.monotonic()
            if done == len(self.checks):
                if self.ranks[0] == self.deputy:
                    self._post({"has_left": True})
                    self._wait(0.3, lambda: self._is_cut_off, stoppable=False)
                return True
            self._try(self.order)
            spent = time.monotonic() - began
            patience = max(0, self.order.seconds - spent) + 3 * _ANSWER_SECONDS + 2 * _CLEANING_SECONDS

    def _lead(self) -> None:
        everyone, outcomes = range(self.world_size), self.results.outcomes
        if self.board:
            roll_call = min(_ROLL_CALL_SECONDS, self._left / 5)
            self._wait(roll_call, lambda: len(self.results.hosts) == self.world_size or self._is_cut_off)
            self.silent = set(everyone) - self.results.hosts.keys()
        save_location = self.order.save_location  # A deputy must remove what was saved under its leader.
        if not (save_location and self.settings.save_folder):
            folder = self.settings.save_folder or str(self.scratch)
            save_location = storage.join(folder, f"vidlang-doctor-{secrets.token_hex(6)}")
        is_over = False
        for number in range(self.order.number + 1, len(self.checks)):
            check, began = self.checks[number], time.monotonic()
            if is_over:
                outcomes[check.name] = dict.fromkeys(everyone, Outcome("skipped", f"stopped by {self.stopped_by}"))
                continue
            # After a signal one more order goes out, to show which ranks are still there.
            if not (is_over := bool(self.stopped_by)):
                log.info(f"checking {check.name}")
            unfit = {rank for rank, outcome in outcomes.get(DEVICES, {}).items() if outcome.status == "failed"}
            members = [rank for rank in everyone if rank not in self.silent and not (check.on_device and rank in unfit)]
            self._give(_Order(number, self._seconds_for(number), members, save_location))
            self._try(self.order)
            self.results.seconds[check.name] = time.monotonic() - began
        self._end_trials()
        reason = f"gave no answer{self._board_fault}"
        for answers in outcomes.values():
            answers |= {rank: Outcome("failed", reason, progress=-1) for rank in everyone if rank not in answers}
        self._remove(save_location)

    def _seconds_for(self, number: int) -> float:
        """All the time that the later checks do not need. If there is too little, all get less alike."""
        own, later = self.checks[number].seconds, sum(check.seconds for check in self.checks[number + 1 :])
        left = self._left - _CLEANING_SECONDS - _ANSWER_SECONDS
        return max(0, min(_MOST_SHARES * own, max(left - later, left * own / (own + later))))

    def _try(self, order: _Order) -> None:
        """Run this examiner's trials. The leader also waits for the others' answers."""
        self._end_trials()
        check, leads = self.checks[order.number], self.ranks[0] == 0 or not self.board
        answers, deadline = self.results.outcomes[check.name], time.monotonic() + order.seconds
        for rank in self.ranks:
            if self.stopped_by:
                self._answer(check, rank, Outcome("failed", f"was stopped by {self.stopped_by}"))
            elif check.joint and rank not in order.members:
                self._answer(check, rank, Outcome("skipped", "its device failed or it came late"))
            else:
                self.trials[rank] = self._start(check, order, rank)
        reason, broken_at = f"did not finish in {order.seconds:.0f} s", None
        while awaited := set(range(self.world_size) if leads else self.ranks) - self.silent - answers.keys():
            now = time.monotonic()
            dropped_out = any(answers[rank].status != "ok" for rank in order.members if rank in answers)
            if leads and check.joint and dropped_out and not self.order.is_broken:
                self._give(replace(order, is_broken=True))
            if self.order.is_broken and broken_at is None:
                broken_at = now
                if now + _STRAGGLER_SECONDS < deadline:
                    deadline, reason = now + _STRAGGLER_SECONDS, "was left waiting"
            if self.stopped_by and now < deadline:
                deadline, reason = now, f"was stopped by {self.stopped_by}"
            for rank in awaited & self.trials.keys():
                if now >= deadline:
                    self.trials[rank].cut_short(reason)
                if outcome := self.trials[rank].outcome():
                    self._answer(check, rank, outcome)
            if now > deadline + _ANSWER_SECONDS or self._is_cut_off:
                self.silent |= awaited - set(self.ranks)
            self._listen()

    def _start(self, check: Check, order: _Order, rank: int) -> RunningTrial:
        name = f"{order.number}-{rank}"
        (scratch := self.scratch / name).mkdir()
        store = partial(dist.FileStore, str(self.scratch / f"{order.number}.store"), -1)
        trial = partial(
            _trial,
            rank=rank,
            local_rank=int(os.environ.get("LOCAL_RANK", 0)) if "RANK" in os.environ else rank,
            local_size=self.local_size,
            world_size=self.world_size,
            members=order.members,
            accelerator=self.settings.accelerator,
            shards=self.settings.shards,
            save_location=order.save_location,
            scratch=scratch,
            open_store=partial(board.open_store, str(order.number)) if self.board else store,
        )
        return RunningTrial(check, partial(trial, len(self.ranks)), self.scratch / f"{name}.log")

    def _remove(self, save_location: str) -> None:
        answers = self.results.outcomes.get(SAVE)
        if not answers or not self.settings.save_folder:
            return
        try:
            within(_CLEANING_SECONDS, partial(_remove_folder, save_location), self.scratch / "cleaning.log")
        except OSError as error:
            before, warning = answers[self.ranks[0]], f"could not remove {save_location}, if it was made: {error}"
            detail = f"{before.detail}; {warning}" if before.status == "failed" else warning
            answers[self.ranks[0]] = replace(before, status="failed", detail=detail)

    def _answer(self, check: Check, rank: int, outcome: Outcome) -> None:
        self.results.outcomes[check.name][rank] = outcome
        self._post({"check": check.name, "outcome": asdict(outcome)})

    def _post(self, entry: dict[str, Any]) -> None:
        if self.board:
            self.board.post(f"answers/{self.ranks[0]}", entry | {"rank": self.ranks[0]})

    def _give(self, order: _Order) -> None:
        self.order = order
        if self.board:
            self.board.post("orders", {"order": asdict(order)})

    def _listen(self) -> None:
        time.sleep(_TICK_SECONDS)
        for entry in self.board.news() if self.board else []:
            if "order" in entry:
                self.order = _Order(**entry["order"])
                continue
            self.silent.discard(entry["rank"])
            self.deputy_has_left |= "has_left" in entry
            if "host" in entry:
                self.results.hosts[entry["rank"]] = entry["host"]
            if "outcome" in entry:
                self.results.outcomes[entry["check"]][entry["rank"]] = Outcome(**entry["outcome"])

    def _wait(self, seconds: float, condition: Callable[[], bool], stoppable: bool = True) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not (stoppable and self.stopped_by):
            self._listen()
            if condition():
                return

    def _lose_board(self) -> None:
        """Go on as the leader of this rank alone."""
        assert self.board is not None
        self.board.close()
        self.board, self.silent = None, set(range(self.world_size)) - set(self.ranks)

    def _end_trials(self) -> None:
        while self.trials:
            self.trials.popitem()[1].end()

    def close(self) -> None:
        self._end_trials()
        if self.board:
            self.board.close()

    @property
    def _left(self) -> float:
        return self.settings.deadline - time.monotonic()

    @property
    def _is_cut_off(self) -> bool:
        return self.board is not None and self.board.is_down

    @property
    def _board_fault(self) -> str:
        return f", as the store at MASTER_ADDR failed ({self.board.fault})" if self.board and self.board.is_down else ""

    @contextmanager
    def noting_signals(self) -> Iterator[None]:
        """A launcher sends SIGTERM when any rank dies, and that is when the report matters most."""

        def note(number: int, frame: object) -> None:
            self.stopped_by = signal.Signals(number).name

        # SIGUSR1 is only a job script's early warning.
        handlers = {signal.SIGTERM: note, signal.SIGINT: note, signal.SIGUSR1: signal.SIG_IGN}
        previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}  # type: ignore[arg-type]
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _trial(ranks_here: int, **fields: Any) -> Trial:
    """In the trial's process."""
    if ranks_here > 1:
        torch.set_num_threads(min(torch.get_num_threads(), max(1, available_cores() // ranks_here)))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return Trial(**fields)


def _remove_folder(location: str) -> None:
    if storage.is_remote(location):
        import fsspec

        files = fsspec.url_to_fs(location)[0]
        # By name, because fsspec's recursive removal takes brackets in a path for a pattern.
        for file in files.find(location):
            files.rm_file(file)
    elif Path(location).exists():
        shutil.rmtree(location)
