"""Fifty faults of six kinds, over the three strategies, lose nothing: not a step, a weight or a row in W&B."""

import os
import random
import resource
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch

import pipeline
from launch import exit_codes
from launch.processes.local import vidlang_command
from pipeline.checkpoint.store import CheckpointStore
from tests.processes import children, descendants, is_running, started
from tests.ranks import STRATEGIES, Case, launch
from tests.support import curve, events, steps_done, toy_arguments, wait_for
from tests.wandb_server import WandbServer

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]

KEEP, TIMEOUT_SECONDS, STEPS = 2, 30, 400
SETTINGS = {
    "stages.encoders.steps": 40,
    "stages.joint.steps": STEPS - 40,
    "trainer.workers": 1,
    "trainer.compile": False,
    "checkpoint.every": 2,
    "checkpoint.keep_last": KEEP,
}
EACH = {"kill": 5, "hang_up": 3, "suspend": 2, "fill_disk": 2, "store_outage": 2, "wandb_outage": 2}
FAULTS = {
    "ddp": Counter(EACH) + Counter(kill=1),
    "fsdp": Counter(EACH) + Counter(store_outage=1),
    "zero3": Counter(EACH),
}
assert sum(faults.total() for faults in FAULTS.values()) == 50


class Soak:
    """Each fault strikes a job that is training. One that ends the job returns the statuses that it may end with."""

    def __init__(self, command, run, store, s3, wandb, rng):
        self.command, self.run, self.store, self.s3, self.wandb, self.rng = command, run, store, s3, wandb, rng
        self.log, self.stack, self.job, self.newest = run.with_name("log"), ExitStack(), None, 0

    def start(self):
        starts = len(events(self.run, "started"))
        # With no cache, every record is read from the store.
        environment = os.environ | self.wandb.environment | {"VIDLANG_CACHE_GB": "0"}
        self.job = self.stack.enter_context(started(self.command, self.log, env=environment))
        self.wait_until(lambda: len(events(self.run, "started")) > starts)

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.job.poll() is not None, 300, pause=0.2)
        assert self.job.poll() is None, self.log.read_text()[-3000:]

    def train_for(self, steps):
        goal = steps_done(self.run) + steps
        self.wait_until(lambda: steps_done(self.run) >= goal)

    def suffer(self, fault):
        if self.job is None:
            self.start()
        self.train_for(self.rng.randint(1, 5))
        time.sleep(self.rng.uniform(0, 0.2))
        family = descendants(self.job.pid)
        if statuses := getattr(self, fault)():
            assert self.job.wait(300) in statuses, (fault, self.log.read_text()[-3000:])
            wait_for(lambda: not any(map(is_running, family)))
            self.job, saved = None, self.store.steps()
            assert self.newest <= max(saved, default=0) and len(saved) <= KEEP + 1
            self.newest = max(saved, default=0)
            if statuses == [exit_codes.STOPPED]:
                assert self.newest == steps_done(self.run) and pipeline.status(self.run).state == "stopped"
            else:
                assert pipeline.status(self.run).state == "failed"

    def victim(self):
        return self.rng.choice([-self.job.pid, self.job.pid, *children(self.job.pid)])

    def kill(self):
        os.kill(self.victim(), signal.SIGKILL)
        return [-signal.SIGKILL, 128 + signal.SIGKILL, 1]

    def hang_up(self):
        os.kill(self.victim(), self.rng.choice([signal.SIGHUP, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1]))
        return [exit_codes.STOPPED]

    def suspend(self):
        family = [self.job.pid, *descendants(self.job.pid)]
        for number, seconds in ((signal.SIGSTOP, TIMEOUT_SECONDS + 3), (signal.SIGCONT, 0)):
            for pid in family:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            time.sleep(seconds)
        self.train_for(3)

    def fill_disk(self):
        """The kernel refuses the writes of the ranks and of W&B's process, their log included."""
        tracking = [
            pid for pid in descendants(self.job.pid) if b"wandb" in Path(f"/proc/{pid}/cmdline").read_bytes()[:300]
        ]
        writers = [*children(self.job.pid), *tracking]

        def limit(size):
            for pid in writers:
                with suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        limit(0)
        if not self.store.location.startswith("s3://"):
            return [exit_codes.GAVE_UP]
        newest = max(self.store.steps(), default=0)
        self.wait_until(lambda: max(self.store.steps(), default=0) > newest + 4)
        limit(resource.RLIM_INFINITY)
        return self.train_for(1)

    def store_outage(self):
        self.train_for(1)
        with self.s3.outage():
            time.sleep(8)
        self.train_for(10)

    def wandb_outage(self):
        """Every other one lasts until the next, and so through some ends and starts of jobs."""
        was_down, self.wandb.outage = self.wandb.outage, True
        self.train_for(5)
        self.wandb.outage = not was_down


@pytest.mark.parametrize("name", FAULTS)
def test_soak(features, tmp_path, s3, name):
    rng, run, settings = random.Random(name), tmp_path / "run", SETTINGS | STRATEGIES[name]
    s3.files.put(f"{features}/", shards := f"{s3.url}/shards/", recursive=True)
    store = CheckpointStore(f"{s3.url}/checkpoints" if name == "fsdp" else str(run / "checkpoints"))
    own = {"trainer.timeout_seconds": TIMEOUT_SECONDS, "wandb.mode": "auto"}
    own |= {"checkpoint.folder": store.location} if name == "fsdp" else {}
    command = [*vidlang_command(), "train", *toy_arguments(shards, run, settings | own), "--devices", 2]
    faults = sorted(FAULTS[name].elements())
    rng.shuffle(faults)

    with WandbServer(tmp_path / "home") as wandb:
        soak = Soak(command, run, store, s3, wandb, rng)
        with soak.stack:
            for fault in faults:
                soak.suffer(fault)
            if soak.job is None:
                soak.start()
            assert soak.job.wait(1200) == 0, soak.log.read_text()[-3000:]
        wandb.sync(run)
        (tracked,) = wandb.runs.values()

    launch(2, Case(features, tmp_path / "unbroken", settings | {"checkpoint.every": None}))
    assert curve(run) == curve(tmp_path / "unbroken") and len(curve(run)) == STEPS
    torch.testing.assert_close(pipeline.load(run).weights, pipeline.load(tmp_path / "unbroken").weights, rtol=0, atol=0)
    assert "damaged" not in soak.log.read_text() and not events(run, "rollback")
    assert [entry.step for entry in store.survey()] == store.steps() and len(store.steps()) == KEEP

    assert sorted(set(tracked.curve)) == [(row["step"], row["loss"]) for row in curve(run)]
    print(f"{len(tracked.curve) - STEPS} rows arrived twice; {len(events(run, 'started'))} jobs")
    steps = [row["_step"] for row in tracked.history]
    assert steps == sorted(set(steps)) and tracked.state == "finished"
    assert any(alert["title"] == "Restarted" for alert in tracked.alerts)
