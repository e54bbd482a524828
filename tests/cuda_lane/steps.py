"""What each training step costs the host, seen from inside a lane process."""

import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

from lightning.pytorch import Callback
from torch._dynamo.utils import counters

from tests.cuda_lane.observing import Counts, counts


@dataclass(frozen=True)
class Step:
    stage_step: int
    """Counted from 1."""
    counts: Counts
    compilations: int
    seconds: dict[str, float]
    """By phase: loop, forward, backward and update."""
    flops: int
    micro_batches: int
    objectives: tuple[str, ...]
    ends_stage: bool


class WatchSteps(Callback):
    """A step lasts from the end of the one before, so Lightning's loop and the batch's copies are part of it."""

    def __init__(self):
        self.steps = []

    def on_train_start(self, trainer, module):
        self._restart()

    def on_train_batch_start(self, trainer, module, batch, index):
        self._phase_ends("loop")

    def on_before_backward(self, trainer, module, loss):
        self._phase_ends("forward")

    def on_after_backward(self, trainer, module):
        self._phase_ends("backward")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self._phase_ends("update")
        settings, done = module.settings, module.state.step
        self._flops += module.network.total_work(batch.batch, module.weights).flops
        if batch.index == settings.plan.micro_batches - 1:
            spent = counts() - self._counts, _compilations() - self._compilations, dict(self._seconds), self._flops
            ends = done == settings.steps.stop
            self.steps.append(
                Step(done - settings.steps.start, *spent, settings.plan.micro_batches, tuple(module.weights), ends)
            )
            self._restart()
        self._since = time.perf_counter()

    @contextmanager
    def clock_stopped(self):
        start = time.perf_counter()
        yield
        self._since = getattr(self, "_since", start) + time.perf_counter() - start

    def _phase_ends(self, phase):
        now = time.perf_counter()
        self._seconds[phase] += now - self._since
        self._since = now

    def _restart(self):
        self._counts, self._compilations, self._seconds, self._flops = counts(), _compilations(), Counter(), 0
        self._since = time.perf_counter()


def _compilations():
    return counters["frames"]["total"]
