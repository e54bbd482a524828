"""`from_recipe`: one stage of a recipe as a LightningModule for any Trainer."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.config.parsing import require_known
from pipeline.config.schema import Recipe
from pipeline.hub.exporting import Location
from pipeline.models.common.added.matching import STATE_NCE
from pipeline.runs.state import LoopState
from pipeline.training.assembly import StageSource, checked_reader, validation_for
from pipeline.training.lightning_module import VideoTextModule
from pipeline.training.starting import first_model, recipe_for

log = logging.getLogger("vidlang")

_COUNTERPARTS = {
    "checkpoint.*": "the ElasticCheckpoint or ModelCheckpoint callback",
    "wandb.*": "WandbLogger",
    "trainer.log_every": "log_every_n_steps",
    "trainer.validate_every": "val_check_interval",
    "trainer.timeout_seconds": "the HangWatchdog callback",
    "trainer.max_bad_steps": "the DivergenceGuard callback",
    "trainer.spike_factor": "the DivergenceGuard callback",
    "trainer.max_rollbacks": "the DivergenceGuard callback, which stops and does not go back",
    "trainer.max_skip_rate": "the BadRecordLimit callback",
    "trainer.outage_seconds": "VIDLANG_OUTAGE_SECONDS",
    "trainer.profile_step": "its profiler",
}


def from_recipe(
    recipe: Location,
    shards: Location,
    overrides: Mapping[str, Any] | None = None,
    *,
    seed: int | None = None,
    steps: int | None = None,
    stage: str | None = None,
    init: Location | None = None,
    val_shards: Location | None = None,
) -> VideoTextModule:
    """A LightningModule for `Trainer.fit(module, datamodule=module.datamodule())`.

    It trains one `stage` of the recipe, with a schedule that is `steps` long. By default that is the first stage that
    has steps, apart from a warm-up of `state_nce` alone.
    `init` gives it its first weights: an export, a run, or a `.ckpt` of an earlier stage.
    """
    given = {f"trainer.{key}": value for key, value in (("seed", seed), ("steps", steps)) if value is not None}
    whole = recipe_for(recipe, {**(overrides or {}), **given}, init, None)
    _name_what_is_the_trainers(whole, overrides or {})
    resolved = _one_stage(whole, stage)
    opened, validated = ShardSet(shards), None if val_shards is None else ShardSet(val_shards)
    opened.require_whole()
    model = first_model(resolved, opened, init)
    reader = checked_reader(resolved, model, opened)
    validation = None if validated is None else validation_for(resolved, model, validated)
    state = LoopState(resolved.stage_steps())
    return VideoTextModule.of(StageSource(resolved, state.stage_of(0)[0], model, opened, reader, validation), state)


def _one_stage(recipe: Recipe, stage: str | None) -> Recipe:
    stage = stage or _default_stage(recipe)
    require_known([stage], recipe.stages, "", "stage")
    if not (steps := recipe.trainer.steps or recipe.stages[stage].steps):
        raise UserError(f"the recipe gives stage {stage} no steps; give from_recipe steps=")
    stages = {name: replace(one, steps=steps if name == stage else 0) for name, one in recipe.stages.items()}
    return replace(recipe, stages=stages, trainer=replace(recipe.trainer, steps=steps))


def _default_stage(recipe: Recipe) -> str:
    """A warm-up alone would silently leave the model's own objectives untrained."""
    run = [name for name, stage in recipe.stages.items() if stage.steps]
    return next((name for name in run if list(recipe.stages[name].weights) != [STATE_NCE]), run[0])


def _name_what_is_the_trainers(recipe: Recipe, overrides: Mapping[str, Any]) -> None:
    config = recipe.trainer
    for key, is_set in (("callbacks", config.callbacks), ("logger", config.logger)):
        if is_set:
            raise UserError(f"trainer.{key} is for `vidlang train`; leave it out, and give your Trainer {key}=")
    if config.strategy != "ddp":
        raise UserError(f"trainer.strategy {config.strategy} needs `vidlang train`; set it to ddp for your own Trainer")
    for key in overrides:
        for pattern, counterpart in _COUNTERPARTS.items():
            if fnmatchcase(key, pattern):
                log.warning(f"{key} has no effect outside `vidlang train`; with your own Trainer, use {counterpart}")
