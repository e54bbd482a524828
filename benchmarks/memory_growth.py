"""The peak memory of a whole job, against one with ten times the records and ten times the steps."""

import os
import tempfile
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

import pipeline
from benchmarks.data_scale import feature_shards
from benchmarks.setting import Setting, in_new_process, markdown
from pipeline.measuring.memory import status_bytes

_RECORDS_IN_A_SHARD, _SHARDS, _STEPS = 500, 200, 150
_SETTINGS = {"stages.encoders.steps": 0, "checkpoint.every": 50, "trainer.accelerator": "cpu", "wandb.mode": "disabled"}


class _Peaks(Callback):
    megabytes: dict[str, float]

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if module.state.step == module.state.total_steps - 5:  # While the loader still runs.
            loaders = [process for worker in _children(os.getpid()) for process in _children(worker)]
            self.megabytes = {"trainer": _peak(os.getpid()), "loader": max(map(_peak, loaders))}


def measure(setting: Setting) -> dict[str, float]:
    once, tenfold = (in_new_process(_job, scale) for scale in (1, 10))
    figures: dict[str, float] = {}
    for name in once:
        figures |= {f"{name}_megabytes": once[name], f"{name}_tenfold_megabytes": tenfold[name]}
        figures[f"{name}_growth"] = tenfold[name] / once[name] - 1
    return figures


def table(figures: dict[str, float], setting: Setting) -> str:
    sizes = [f"{n * _SHARDS * _RECORDS_IN_A_SHARD:,} records, {n * _STEPS:,} steps" for n in (1, 10)]
    formats = {"megabytes": "{:,.0f} MB", "tenfold_megabytes": "{:,.0f} MB", "growth": "{:+.1%}"}
    rows = [
        [f"The {name}", *(spec.format(figures[f"{name}_{key}"]) for key, spec in formats.items())]
        for name in ("trainer", "loader")
    ]
    return markdown(["Peak memory", *sizes, "Growth"], rows)


def _job(scale: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        shards, peaks = feature_shards(Path(name) / "shards", _RECORDS_IN_A_SHARD, scale * _SHARDS), _Peaks()
        settings = _SETTINGS | {"trainer.steps": scale * _STEPS}
        pipeline.train("univl/tiny", shards, Path(name) / "run", settings, callbacks=[peaks])
    return peaks.megabytes


def _children(process: int) -> list[int]:
    statuses = {int(path.parent.name): _read(path) for path in Path("/proc").glob("[0-9]*/status")}
    return [number for number, status in statuses.items() if f"PPid:\t{process}\n" in status]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # The process has just ended.
        return ""


def _peak(process: int) -> float:
    return status_bytes("VmHWM", process) / 1e6
