"""What each training step costs the host, seen from inside a lane process."""

import os
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch._dynamo.utils import counters

from pipeline.training.cluster import Cluster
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
    passes: int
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
        if batch.index == settings.plan.passes - 1:
            spent = counts() - self._counts, _compilations() - self._compilations, dict(self._seconds), self._flops
            ends = done == settings.steps.stop
            self.steps.append(
                Step(done - settings.steps.start, *spent, settings.plan.passes, tuple(module.weights), ends)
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


class _FirstOfMany(Cluster):
    """The ranks that are not there agree with this one."""

    def gather(self, value):
        return [value] * self.world_size

    def sum(self, *numbers):
        return [number * self.world_size for number in numbers]

    def take_first_ranks(self, tensors):
        pass


@contextmanager
def as_first_of(ranks):
    """Train as rank 0 of a job on one host, through the real NCCL process group. It cannot save."""
    torch.cuda.set_device(device := torch.device("cuda", 0))
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
    with patch.object(Cluster, "join", return_value=_FirstOfMany(device, 0, ranks, 0, ranks)), patch.dict(os.environ):
        yield
