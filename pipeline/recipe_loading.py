"""Reading a recipe: defaults, then a YAML file, then dotted overrides."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from datamodules.core.errors import UserError
from pipeline.config import components
from pipeline.config.added import AddedConfig
from pipeline.config.lora import LoRAConfig
from pipeline.config.parsing import parse_section, require_known, require_mapping, typed_values
from pipeline.config.schema import Recipe
from pipeline.config.sections import (
    FORMER_STAGE_KEYS,
    CheckpointConfig,
    OptimizerConfig,
    Stage,
    TrainerConfig,
    VideoConfig,
    WandbConfig,
)
from pipeline.config.task import TaskConfig, require_task
from pipeline.models.common.registry import SHIPPED, find_architecture, find_sections
from pipeline.objectives.catalogue import OBJECTIVES
from pipeline.tasks.registry import find_task

ALL_STAGES = "all"
PLANS_FOLDER = "plans"
RUN_SECTION = "run"
"""What a run adds to its `config.yaml`. It is ignored here, so that the file is itself a recipe."""
_SHARED_SECTIONS: dict[str, type] = {
    "video": VideoConfig,
    "optimizer": OptimizerConfig,
    "trainer": TrainerConfig,
    "checkpoint": CheckpointConfig,
    "wandb": WandbConfig,
    "added": AddedConfig,
    "lora": LoRAConfig,
}


def shipped_recipes() -> list[str]:
    folders = [
        folder for folder in resources.files("recipes").iterdir() if folder.is_dir() and folder.name != PLANS_FOLDER
    ]
    files = [f"{folder.name}/{file.name}" for folder in folders for file in folder.iterdir()]
    return sorted(name.removesuffix(".yaml") for name in files if name.endswith(".yaml"))


def load_recipe(
    recipe: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    inherited: Callable[[], Mapping[str, Any]] = dict,
) -> Recipe:
    """Read a shipped recipe such as `univl/tiny`, or a YAML file, and apply overrides such as `model.dropout`.

    `stages.all.KEY` sets that key in every stage. A fine-tuning recipe starts from the model that `inherited` gives.
    """
    return _fitting_its_model(parse_recipe(recipe, overrides, inherited))


def parse_recipe(
    recipe: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    inherited: Callable[[], Mapping[str, Any]] = dict,
) -> Recipe:
    """`load_recipe` without the checks that need the architecture's or the task's code, and so torch."""
    values = _read(os.fspath(recipe))
    if values.get("task") or any(key.startswith("task.") for key in overrides or {}):
        values = _inheriting(values, inherited())
    return _parsed(_overridden(values, overrides))


def check_own_keys(recipe: str, overrides: Mapping[str, Any], architecture: str | None) -> None:
    """What can be said of a fine-tuning recipe without reading its model, whose `architecture` may be known."""
    values = _overridden(_read(recipe), overrides)
    _shared_sections(values)
    for name, section in zip(("model", "data"), find_sections(architecture) if architecture else (), strict=False):
        typed_values(section, values.get(name), name)


def recipe_from(values: Mapping[str, Any]) -> Recipe:
    return _fitting_its_model(_parsed(values))


def _parsed(values: Mapping[str, Any]) -> Recipe:
    shared = _shared_sections(values)
    config_class, data_class = find_sections(values.get("architecture"))
    recipe = Recipe(
        architecture=values["architecture"],
        model=parse_section(config_class, values.get("model"), "model"),
        data=parse_section(data_class, values.get("data"), "data"),
        **shared,
    )
    for name, stage in recipe.stages.items():
        if not recipe.task:
            shipped = recipe.architecture in SHIPPED
            own = () if shipped else find_architecture(recipe.architecture).objectives
            _require_objectives(name, stage, list(dict.fromkeys([*own, *OBJECTIVES])))
        elif stage.data:
            raise UserError(f"a fine-tuning stage has no data of its own; move stages.{name}.data to data")
        recipe.plan(name)
        recipe.data_in(name)
    return recipe


def _shared_sections(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that mean the same for every architecture."""
    require_known(values.keys() - {RUN_SECTION}, [field.name for field in fields(Recipe)], "")
    trainer = require_mapping(values.get("trainer"), "trainer")
    extras = {key: components.components_in(trainer.get(key), f"trainer.{key}") for key in components.KEYS}
    values = {**values, "trainer": trainer | extras}
    sections: dict[str, Any] = {
        name: parse_section(section, values.get(name), name) for name, section in _SHARED_SECTIONS.items()
    }
    task = parse_section(TaskConfig, values["task"], "task") if values.get("task") else None
    if task:
        require_task(task.name)
    listed = require_mapping(values.get("stages"), "stages")
    stages = {
        str(name): parse_section(Stage, _respelled(stage, f"stages.{name}"), f"stages.{name}")
        for name, stage in listed.items()
    }
    if ALL_STAGES in stages or not any(stage.steps for stage in stages.values()):
        raise UserError(f"the recipe needs a stage with steps above zero, and none named {ALL_STAGES!r}")
    return sections | {"task": task, "stages": stages}


def _respelled(stage: Any, name: str) -> dict[str, Any]:
    keys = require_mapping(stage, name)
    for former, current in FORMER_STAGE_KEYS.items():
        if former in keys and keys.setdefault(current, keys[former]) != keys.pop(former):
            raise UserError(f"{name} gives both {current} and its former name, {former}; remove {former}")
    return keys


def _require_objectives(name: str, stage: Stage, known: Collection[str]) -> None:
    require_known(stage.objectives, known, f"stages.{name}.objectives.", "objective")
    require_known(stage.in_tasks, stage.objectives, "", f"objective in stages.{name}.tasks,")
    numbers = [*stage.objectives.values(), *stage.learning_rate_scales.values(), *stage.tasks.values()]
    if not stage.weights or not all(math.isfinite(number) and number >= 0 for number in numbers):
        raise UserError(f"stages.{name} needs an objective weighted above zero, and no weight or scale below zero")


def _fitting_its_model(recipe: Recipe) -> Recipe:
    from pipeline.models.common.added.matching import STATE_NCE, TOWER_NCE
    from pipeline.models.common.added.objectives import EMBEDDING_OBJECTIVE, MOST_SLOTS

    architecture = find_architecture(recipe.architecture)
    task = find_task(recipe.task.name) if recipe.task else None
    if task and recipe.task:
        task.downstream_for(recipe.architecture, recipe.task)
    if recipe.model.text_tower and architecture.reads_pixels:
        raise UserError(f"{recipe.architecture} has no features to set beside a text tower; leave out model.text_tower")
    adds_objectives = recipe.objectives_beyond(architecture.objectives)
    for name, stage in recipe.stages.items():
        if task:
            _require_objectives(name, stage, task.objectives)
        for objective in () if task else stage.weights:
            architecture.require_inputs_for(objective, recipe.architecture)
        if TOWER_NCE in stage.weights and recipe.model.text_tower is None:
            raise UserError(f"{TOWER_NCE} needs a text tower; add --model.text_tower NAME, or leave the objective out")
        added = EMBEDDING_OBJECTIVE, STATE_NCE, TOWER_NCE
        contrastive = task.contrastive if task else list(dict.fromkeys([*architecture.contrastive, *added]))
        require_known(stage.global_negatives, contrastive, "", "contrastive objective")
        architecture.check_lengths(recipe.model, recipe.data_in(name), recipe.video)
        longest = max(recipe.video.max_frames, recipe.data_in(name).max_tokens) if adds_objectives else 0
        if longest > MOST_SLOTS:
            raise UserError(f"added objectives take a video.max_frames and data.max_tokens of at most {MOST_SLOTS}")
    return recipe


def _inheriting(values: dict[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    if not model:
        # Only a recipe that says how large its model is can start from nothing.
        if not (values.get("architecture") and "width" in require_mapping(values.get("model"), "model")):
            raise UserError("this recipe fine-tunes a trained model; name one with --init RUN_OR_EXPORT")
        return values
    if (asked := values.get("architecture", model["architecture"])) != model["architecture"]:
        raise UserError(f"the saved weights are a {model['architecture']} and the recipe is for {asked}")
    # The kernel suited the device that it trained on, and says nothing about the weights.
    model = {**model, "model": model["model"] | {"attention_kernel": "auto"}}
    sections = {name: model[name] | require_mapping(values.get(name), name) for name in ("model", "data", "video")}
    return values | sections | {"architecture": model["architecture"]}


def _read(recipe: str) -> dict[str, Any]:
    if Path(recipe).is_file():
        source: Any = Path(recipe)
    else:
        require_known([recipe], shipped_recipes(), "", "recipe or missing file")
        source = resources.files("recipes") / f"{recipe}.yaml"
    return read_yaml(source, recipe)


def read_yaml(source: Any, name: str) -> dict[str, Any]:
    try:
        return require_mapping(yaml.load(source.read_bytes(), _RecipeLoader), name)
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error


class _RecipeLoader(yaml.SafeLoader):
    """Refuses a key given twice, where YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} gives {key.value} a second time")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _overridden(values: dict[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    for key, value in (overrides or {}).items():
        _override(values, key, value)
    return values


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    if match := components.OVERRIDE.fullmatch(key):
        trainer = require_mapping(values.get("trainer"), "trainer")
        values["trainer"] = trainer | {match[1]: components.overridden(trainer.get(match[1]), match, value)}
        return
    *parents, last = key.split(".")
    if parents[:1] == ["stages"] and len(parents) > 1:
        stages = list(require_mapping(values.get("stages"), "stages"))
        require_known(parents[1:2], [*stages, ALL_STAGES], "stages.", "stage")
        if parents[1] == ALL_STAGES:
            for stage in stages:
                _override(values, ".".join(["stages", stage, *parents[2:], last]), copy.deepcopy(value))
            return
        if len(parents) == 2:  # An override wins, whichever name it or the file uses.
            last = FORMER_STAGE_KEYS.get(last, last)
            values["stages"] = {**values["stages"], parents[1]: _respelled(values["stages"][parents[1]], parents[1])}
    if "learning_rate_scales" in parents:  # The name of an inner part has dots of its own.
        depth = parents.index("learning_rate_scales") + 1
        parents, last = parents[:depth], ".".join([*parents[depth:], last])
    for parent in parents:
        # A copy, because YAML anchors can make two stages share one mapping.
        values[parent] = require_mapping(values.get(parent), parent)
        values = values[parent]
    values[last] = value
