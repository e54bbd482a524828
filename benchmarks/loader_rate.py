"""The timed side of `feature_loader`: `python -P loader_rate.py SHARDS TOKENIZER` prints rates for each line it reads.

It times whichever vidlang is on PYTHONPATH, so it uses only names that the first release has too.
"""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import datamodules
from datamodules import BatchPlan, ShardSet, VideoTextDataModule
from datamodules.clip_readers import FeatureReader, RowGrid
from pipeline import load_recipe
from pipeline.models.univl.module import UniVLModule
from pipeline.tokenizer import TextTokenizer

RECIPE, STAGE = "univl/paper", "joint"
GROUPS_PER_MICRO_BATCH = 15
_WARM_BATCHES, _TIMED_BATCHES = 5, 100


def pairs_a_second(batches: Iterable[Any], pairs_a_batch: int) -> tuple[float, float]:
    """By the clock, and by the CPU time of this process and the loader's, which other programs disturb less."""
    times = [
        (time.perf_counter(), _cpu_seconds(os.getpid()))
        for _ in islice(batches, _WARM_BATCHES, _WARM_BATCHES + _TIMED_BATCHES + 1, _TIMED_BATCHES)
    ]
    clock, cpu = (_TIMED_BATCHES * pairs_a_batch / (end - start) for start, end in zip(*times, strict=True))
    return clock, cpu


def _cpu_seconds(process: int) -> float:
    """With its running descendants'."""
    folder = Path(f"/proc/{process}")
    user, system = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
    children = (folder / "task" / str(process) / "children").read_text().split()
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK") + sum(_cpu_seconds(int(one)) for one in children)


def main(shards: str, tokenizer: str) -> None:
    recipe = load_recipe(RECIPE)
    stage, data = recipe.stages[STAGE], recipe.data_in(STAGE)
    plan = BatchPlan(stage.group_size * GROUPS_PER_MICRO_BATCH, stage.group_size, GROUPS_PER_MICRO_BATCH)
    reader = FeatureReader(RowGrid(1, recipe.video.max_frames), "synthetic", 1)
    collator = UniVLModule.builder_class(data, TextTokenizer(Path(tokenizer).read_text()), reader, tuple(stage.weights))
    print(Path(datamodules.__file__).resolve().parents[1], flush=True)
    for _ in sys.stdin:
        module = VideoTextDataModule(ShardSet(shards), collator, plan, steps=10**6, workers=1)
        with closing(module.train_dataloader()) as loader:
            rates = pairs_a_second(loader, plan.global_batch_size * data.bag_size)
        print(*rates, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
