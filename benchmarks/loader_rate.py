"""The timed side of `feature_loader`: `python -P loader_rate.py SHARDS TOKENIZER` prints a rate for each line it reads.

It times whichever vidlang is on PYTHONPATH, so it uses only names that the first release has too.
"""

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


def pairs_a_second(batches: Iterable[Any], pairs_a_batch: int) -> float:
    times = [time.perf_counter() for _ in islice(batches, _WARM_BATCHES + _TIMED_BATCHES + 1)]
    return _TIMED_BATCHES * pairs_a_batch / (times[-1] - times[_WARM_BATCHES])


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
            rate = pairs_a_second(loader, plan.global_batch_size * data.bag_size)
        print(rate, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
