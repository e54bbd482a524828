"""`preview`: a recipe's first samples, sampled by the training loader and written as one HTML page."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.batches.batching import BatchPlan
from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, publish
from datamodules.datamodule import BatchCollator, VideoTextDataModule
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.config.parsing import require_known
from pipeline.core.naming import require_page
from pipeline.corpus.preview_page import Previewed, page
from pipeline.models.common.video_input import open_reader
from pipeline.training.assembly import collator_for
from pipeline.training.starting import first_model, recipe_for

MOST_SAMPLES = 200


def preview(
    recipe: str | os.PathLike[str],
    shards: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    samples: int = 12,
    stage: str | None = None,
    init: str | os.PathLike[str] | None = None,
) -> None:
    """Write the page to the file `out`. `stage` is the recipe's last unless it is named."""
    resolved, out = recipe_for(recipe, overrides, init, None), Path(out)
    stage = stage or list(resolved.stage_steps())[-1]
    require_known([stage], resolved.stages, "", "stage")
    if not 1 <= samples <= MOST_SAMPLES:
        raise UserError(f"--samples is {samples}; a page holds 1 to {MOST_SAMPLES}")
    require_page(out)
    make_writable_folder(out.parent)
    shard_set = ShardSet(shards)
    model, objectives = first_model(resolved, shard_set, init), list(resolved.stages[stage].weights)
    collator = collator_for(resolved, resolved.data_in(stage), model, open_reader(model.spec, shard_set), objectives)
    trainer, plan = resolved.trainer, BatchPlan(samples, samples)
    data = VideoTextDataModule(
        shard_set,
        _Uncollated(collator),
        plan,
        steps=1,
        seed=trainer.seed,
        workers=1,
        decode_deadline=trainer.decode_deadline,
    )
    with closing(data.train_dataloader()) as loader:
        (sampled,) = loader
    facts = f"Stage {stage} ({', '.join(objectives)}), seed {trainer.seed}. Video: {model.spec.extractor}."
    publish(
        out, page(f"{os.fspath(recipe)} on {shard_set.location}", facts, sampled.batch, sampled.skips, model.tokenizer)
    )


@dataclass(frozen=True)
class _Uncollated:
    collator: BatchCollator[Any, Any]

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Previewed:
        sample = self.collator.sample(stored, rng)
        # A collator whose samples do not speak for themselves offers another view of them.
        return Previewed(stored.record, getattr(self.collator, "previewed", lambda same: same)(sample))

    def collate(self, groups: list[list[Previewed]]) -> list[Previewed]:
        return groups[0]
