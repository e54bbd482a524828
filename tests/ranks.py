"""Real ranks for tests, many cases to a launch, and callbacks that make things go wrong at a chosen step."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from lightning.pytorch import Callback

from datamodules.workers.parallel import die_with_parent
from launch.processes.local import reserved_port
from tests.support import saved_steps, train_toy, wait_for
from tests.warm_start import RANK

STRATEGIES = {
    "ddp": {"trainer.strategy": "ddp"},
    "fsdp": {"trainer.strategy": "fsdp"},
    "zero1": {"trainer.strategy": "deepspeed", "trainer.zero_stage": 1},
    "zero2": {"trainer.strategy": "deepspeed", "trainer.zero_stage": 2},
    "zero3": {"trainer.strategy": "deepspeed", "trainer.zero_stage": 3},
}
NO_DROPOUT = {"model.dropout": 0}
ACCUMULATE = {"stages.all.groups_per_micro_batch": 1}


@dataclass
class Case:
    shards: Path
    out: Path
    overrides: dict = field(default_factory=dict)
    callbacks: list = field(default_factory=list)
    options: dict = field(default_factory=dict)

    def __call__(self):
        return train_toy(self.shards, self.out, self.overrides, callbacks=self.callbacks, **self.options)


_RESERVATIONS = ExitStack()


def free_port():
    return _RESERVATIONS.enter_context(reserved_port())


def launch(ranks, *cases, expect=0, grace_seconds=1):
    """Call each case in turn on `ranks` processes. Once one fails the rest are killed, as a launcher would."""
    with tempfile.NamedTemporaryFile() as file, ExitStack() as stack:
        file.write(pickle.dumps(sys.path) + pickle.dumps(cases))
        file.flush()
        place = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        processes = []
        for rank in range(ranks):
            own = {name: str(value) for name, value in (place | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            process = subprocess.Popen(
                [sys.executable, RANK, file.name], env=os.environ | own, preexec_fn=die_with_parent
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        _wait(processes, any, float("inf"))
        # A killed rank's sockets close before it can be reaped, so a peer that lost contact may be seen to end first.
        _wait(processes, lambda statuses: not expect or expect in statuses, 10)
        statuses = _wait(processes, lambda _: False, grace_seconds)
    assert (expect in statuses) if expect else statuses == [0] * ranks, statuses


def _wait(processes, is_enough, seconds):
    """Their exit statuses, once all have ended, those so far are enough, or the time is up."""
    deadline = time.monotonic() + seconds
    while None in (statuses := [process.poll() for process in processes]):
        if is_enough(statuses) or time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return statuses


@dataclass
class Failing:
    """A case that must raise. Each rank's message goes to `<log>-<rank>`."""

    case: Case
    error: type
    log: Path

    def __call__(self):
        try:
            self.case()
        except self.error as error:
            Path(f"{self.log}-{os.environ['RANK']}").write_text(str(error))


@dataclass(eq=False)
class AtStep(Callback):
    """Acts on one rank as the step after `step` is about to begin."""

    step: int
    rank: int = 0

    def on_train_batch_start(self, trainer, module, batch, index):
        if (module.state.step, trainer.global_rank, batch.index) == (self.step, self.rank, 0):
            self.act(module)


@dataclass(eq=False)
class SignalDuring(AtStep):
    """Signals one rank during step number `step`, which should therefore be the last."""

    number: int = signal.SIGTERM

    def __post_init__(self):
        self.step -= 1

    def act(self, module):
        os.kill(os.getpid(), self.number)


@dataclass(eq=False)
class KillAfter(AtStep):
    """SIGKILL, once the checkpoint of step `saved` is committed."""

    run: Path = None
    saved: int = None

    def act(self, module):
        wait_for(lambda: (self.saved or self.step) in saved_steps(self.run))
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass(eq=False)
class KillWhileSaving(AtStep):
    """SIGKILL when the save of step `step` has its tensors on disk and is not yet committed."""

    def __post_init__(self):
        self.step -= 1

    def act(self, module):
        from pipeline.checkpoint import writer as checkpoint_writer

        checksum, folder = checkpoint_writer.checksum, f"step-{self.step + 1:08d}"
        checkpoint_writer.checksum = lambda path: (
            os.kill(os.getpid(), signal.SIGKILL) if folder in path else checksum(path)
        )


class Hang(AtStep):
    def act(self, module):
        time.sleep(3600)


@dataclass(eq=False)
class Poison(Callback):
    """Makes one rank's features infinite in the given steps, counted from 1."""

    steps: tuple
    rank: int = 0

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.state.step + 1 in self.steps and trainer.global_rank == self.rank:
            batch.batch.video.fill_(float("inf"))


@dataclass(eq=False)
class BadRecords(Callback):
    """Makes the features infinite in any step that starts at one of these positions of the data."""

    positions: range

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.state.position in self.positions and trainer.global_rank == trainer.world_size - 1:
            batch.batch.video.fill_(float("inf"))


@dataclass(eq=False)
class RecordKeys(Callback):
    folder: Path

    def on_train_batch_start(self, trainer, module, batch, index):
        self.folder.mkdir(exist_ok=True)
        with (self.folder / f"{trainer.global_rank}.jsonl").open("a") as file:
            file.write(json.dumps({"step": module.state.step + 1, "keys": batch.keys}) + "\n")

    def by_step(self):
        """The keys of each step, in the order of its groups."""
        steps = {}
        for path in sorted(self.folder.iterdir()):
            for line in map(json.loads, path.read_text().splitlines()):
                steps.setdefault(line["step"], []).extend(line["keys"])
        return steps
