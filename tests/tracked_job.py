"""A job that does to a run's folder and its tracker what training does, with no model.

As `python -m tests.tracked_job FOLDER STEP MODE`, it trains to each step that it reads, and stops at a 0.
"""

import json
import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

from pipeline.tracking import Tracker, sender

QUICK = {"_REQUEST_SECONDS": 1, "_INIT_SECONDS": 1, "_FINISH_SECONDS": 1, "_CHECK_SECONDS": 0.1, "_LAG_SECONDS": 0.2}
# WandbConfig's module imports torch, which would take most of a process's time.
_CONFIG = {"mode": "auto", "project": None, "entity": None, "name": None, "group": None, "log_checkpoints": False}


class Job:
    def __init__(self, folder, step=0, **config):
        self.metrics, self.step = folder / "metrics.jsonl", step
        self.forget_after(step)
        self.tracker = Tracker(SimpleNamespace(**_CONFIG | config))
        self.tracker.open(folder, "first", {"trainer": {"seed": 1}})

    def forget_after(self, step):
        lines = self.metrics.read_text().splitlines(keepends=True) if self.metrics.exists() else []
        self.metrics.write_text("".join(line for line in lines if json.loads(line)["step"] <= step))
        self.step = step

    def train(self, last, scale=1):
        while self.step < last:
            self.step += 1
            values = {"loss": scale / self.step, "samples_per_second": random.random()}
            with self.metrics.open("a") as file:
                file.write(json.dumps({"step": self.step, **values}) + "\n")
            self.tracker.log(self.step, values)
        return self

    def end(self, failed=False, **how):
        self.tracker.close(failed, **how)


if __name__ == "__main__":
    vars(sender).update(QUICK, _STALLED_CHECKS=600)
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    job = Job(Path(sys.argv[1]), int(sys.argv[2]), mode=sys.argv[3])
    while last := int(input()):
        print(job.train(last).step, flush=True)
    job.end(preempted=True)
