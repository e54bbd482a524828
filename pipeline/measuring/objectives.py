"""`objectives`: how a run's model does at each of its objectives on other shards, beside chance."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from datamodules.batches.batching import BatchPlan
from datamodules.core.errors import UserError
from datamodules.datamodule import VideoTextDataModule
from datamodules.shards.shardset import ShardSet
from datamodules.workers.loading import to_device
from pipeline.config.schema import Recipe
from pipeline.core import chance
from pipeline.core.devices import inferring, pick_device
from pipeline.hub.exporting import Location, find_model
from pipeline.models.common.base import Network
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import open_reader, reading_any
from pipeline.recipe_loading import recipe_from
from pipeline.runs.run_folder import RunFolder
from pipeline.training.assembly import collator_for
from pipeline.training.performance.bare_loop import mean_losses


@dataclass(frozen=True)
class ObjectiveScore:
    objective: str
    loss: float
    chance: float | None = None
    accuracy: float | None = None
    chance_accuracy: float | None = None


def score_objectives(
    run: Location, shards: Location, *, records: int = 2048, best: bool = False, device: str = "auto", workers: int = 1
) -> list[ObjectiveScore]:
    """Each objective on about `records` draws from `shards`, made as the last stage that trains it makes them.

    There is no dropout, and negatives come from a group alone. A small set is drawn from several times.
    """
    if not (config := RunFolder(Path(run).expanduser()).read_config()):
        raise UserError(f"{run} is no run folder; name one, as only its recipe says which objectives it trained")
    recipe, opened = recipe_from(config), ShardSet(shards)
    model = reading_any(find_model(run, best=best).model(), opened)
    network, scores = model.build().to(pick_device(device)), dict[str, ObjectiveScore]()
    for stage in reversed(recipe.stage_steps()):
        for weights in recipe.stages[stage].each_task:
            if weights.keys() - scores.keys():
                scores = _scored(network, model, recipe, stage, weights, opened, records, workers) | scores
    return [scores[name] for name in sorted(scores)]


def _scored(
    network: Network,
    model: SavedModel,
    recipe: Recipe,
    stage: str,
    weights: Mapping[str, float],
    shards: ShardSet,
    records: int,
    workers: int,
) -> dict[str, ObjectiveScore]:
    size, groups = recipe.stages[stage].group_size, recipe.plan(stage).groups_per_micro_batch
    collator = collator_for(recipe, recipe.data_in(stage), model, open_reader(model.spec, shards), tuple(weights))
    steps, sums = -(-records // (size * groups)), defaultdict[str, Any](int)
    data = VideoTextDataModule(shards, collator, BatchPlan(size * groups, size, groups), steps=steps, workers=workers)
    with closing(data.train_dataloader()) as loader, inferring(network.device):
        for batch in loader:
            with chance.tallying() as tally:
                losses = mean_losses(network, network(to_device(batch.batch, network.device), tuple(weights)), size)
            for name, loss in losses.items():
                figures: Tensor = tally.by_objective.get(name, loss.new_zeros(1, chance.COLUMNS))
                sums[name] += torch.cat([loss[None], figures.mean(0)]) / steps
    means = {name: total.tolist() for name, total in sums.items()}
    return {name: ObjectiveScore(name, loss, **chance.readable(rest)) for name, (loss, *rest) in means.items()}
