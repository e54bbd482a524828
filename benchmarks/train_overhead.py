"""What `train` costs beyond the arithmetic: its loop and logging, a checkpoint, and the command's start."""

import copy
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

import pipeline
from benchmarks.setting import Setting, markdown, medians
from launch.processes.local import vidlang_command
from pipeline.checkpoint.store import CheckpointStore
from pipeline.measuring.synthetic_shards import write_synthetic_shards
from pipeline.training.performance.bare_loop import BareLoop, seconds_of

_ONE_GROUP = {
    "model.text_weights": None,
    "stages.encoders.global_batch_size": 15,
    "stages.joint.steps": 0,
    "trainer.workers": 1,
    "trainer.log_every": 1,
    "checkpoint.keep_last": 1,
    "wandb.mode": "offline",
}
_WARM_STEPS = 2


class _BesideABareLoop(Callback):
    """After each step of the run, a copy of its network takes a bare step on the same batch."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_train_start(self, trainer: Any, module: Any) -> None:
        settings = module.settings
        self._loop = BareLoop(copy.deepcopy(module.network), settings.stage, settings.optimizer, settings.precision)
        self._since = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, number: int) -> None:
        device = self._loop.device
        whole = seconds_of(device, lambda: None) + time.perf_counter() - self._since
        bare = seconds_of(device, self._loop.step, batch.batch, module.weights)
        self.rows.append({"seconds": whole, "bare_seconds": bare, "over_bare": whole / bare - 1})
        self._since = time.perf_counter()


class _TimingSaves(Callback):
    """From the end of an update to the moment at which the loop goes on. Each save ends before the next step starts."""

    def __init__(self, checkpoints: Path) -> None:
        self.rows: list[dict[str, float]] = []
        self._checkpoints, self._updated = checkpoints, 0.0

    def on_train_batch_end(self, *_: Any) -> None:
        self._updated = time.perf_counter()  # The run's own callbacks come after this one.

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if not self._updated:
            return
        asked_for_data, _ = trainer.train_dataloader.last_fetch
        self.rows.append({"stall_seconds": asked_for_data - self._updated})
        store = CheckpointStore(str(self._checkpoints))
        while module.state.step not in store.steps():
            time.sleep(0.05)


def measure(setting: Setting) -> dict[str, float]:
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    settings = _ONE_GROUP | {"trainer.accelerator": setting.device.type, "trainer.precision": setting.precision}
    with tempfile.TemporaryDirectory() as name:
        folder, beside = Path(name), _BesideABareLoop()
        shards = write_synthetic_shards(pipeline.load_recipe("univl/paper"), folder)
        steps = {"trainer.steps": _WARM_STEPS + 4 * setting.rounds + 1}
        pipeline.train("univl/paper", shards, folder / "run", settings | steps, callbacks=[beside])
        figures = medians(beside.rows[_WARM_STEPS:-1], "train_")  # The last step saves.
        for kind in ("blocking", "background"):
            saves = _TimingSaves(folder / kind / "checkpoints")
            saving = {
                "trainer.steps": 2 + setting.rounds,
                "checkpoint.every": 1,
                "checkpoint.background": kind != "blocking",
            }
            pipeline.train("univl/paper", shards, folder / kind, settings | saving, callbacks=[saves])
            figures |= medians(saves.rows[1:], f"{kind}_")
        figures["checkpoint_gigabytes"] = sum(f.stat().st_size for f in (folder / kind).rglob("*.distcp")) / 1e9
    figures["background_over_blocking"] = figures["background_stall_seconds"] / figures["blocking_stall_seconds"]
    return figures | medians([{"help_seconds": _help_seconds()} for _ in range(5)])


def table(figures: dict[str, float], setting: Setting) -> str:
    rows = [
        [
            "A step, with logging",
            "{train_seconds:.2f} s",
            "A bare loop: {train_bare_seconds:.2f} s",
            "{train_over_bare:+.1%}",
        ],
        [
            "The stall for a checkpoint of {checkpoint_gigabytes:.1f} GB",
            "{background_stall_seconds:.2f} s",
            "A blocking one: {blocking_stall_seconds:.2f} s",
            "{background_over_blocking:.2f} times",
        ],
        ["`vidlang --help`", "{help_seconds:.2f} s", "", ""],
    ]
    return markdown(["", "vidlang", "Against", "Ratio"], [[cell.format(**figures) for cell in row] for row in rows])


def _help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([*vidlang_command(), "--help"], check=True, capture_output=True)
    return time.perf_counter() - start
