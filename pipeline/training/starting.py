"""The model that a job starts from: new, from `--init`, or from the run's own checkpoint."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from datamodules.core.errors import BadSample, UserError
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.shardset import ShardSet
from datamodules.workers.loading import RECORDS_IN_FLIGHT
from pipeline.backbones import Backbone, build_backbone
from pipeline.backbones.catalogue import RANDOM, fetch_backbone, has_parameters, is_random_unasked
from pipeline.backbones.towers.text import TextTower
from pipeline.config.schema import Recipe
from pipeline.core.devices import seeded
from pipeline.core.naming import require_no_export
from pipeline.core.readiness import warn_of_untrained_parts
from pipeline.core.weights import load_matching
from pipeline.hub.exporting import Location, find_model, find_spec, write_export
from pipeline.layers.adapters import unadapted_name
from pipeline.layers.pretrained import TextWeights
from pipeline.models.common.added.categories import find_categories
from pipeline.models.common.added.matching import MATCHING, TOWER_NCE
from pipeline.models.common.added.objectives import CATEGORY, HEADS
from pipeline.models.common.base import TRAINING_ONLY_KEYS
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.saved_model import ModelSpec, SavedModel
from pipeline.models.common.video_input import TRAINED, features_for_new_model, pixel_input, with_backbone_if_needed
from pipeline.recipe_loading import load_recipe
from pipeline.runs.run_folder import RunFolder
from pipeline.tasks.tuning import new_tuning
from pipeline.tokenizer import TextTokenizer
from pipeline.training.adapting import holding_tower, new_tower, tower_name, with_adapters

log = logging.getLogger("vidlang")

_COUNTED_RECORDS, _LANGUAGE_RECORDS = 5000, 32
_MOST_UNKNOWN = 0.1


def recipe_for(
    recipe: Location, overrides: Mapping[str, Any] | None, init: Location | None, out: Location | None
) -> Recipe:
    """A recipe that names no architecture takes its model from `init`, or from the run if that has been deleted."""

    def inherited() -> dict[str, Any]:
        try:
            spec = find_spec(init).to_dict() if init else {}
        except UserError:
            if not (out and (config := RunFolder(Path(out).expanduser()).read_config())):
                raise
            return config
        return spec and spec | {"video": spec["video"] | {"allow_other_extractor": False}}

    return load_recipe(recipe, overrides, inherited)


def first_model(recipe: Recipe, shards: ShardSet, init: Location | None) -> SavedModel:
    return new_model(recipe, shards) if init is None else initialised_model(find_model(init).model(), recipe, shards)


def initialise(
    recipe: Location, shards: Location, out: Location, overrides: Mapping[str, Any] | None = None
) -> SavedModel:
    """Write the model that a new run of the recipe would start from, as an export."""
    require_no_export(Path(out))
    model = new_model(load_recipe(recipe, overrides), ShardSet(shards)).merged()
    write_export(model, Path(out), {"steps": 0})
    return model


def new_model(recipe: Recipe, shards: ShardSet, tokenizer: TextTokenizer | None = None) -> SavedModel:
    """The same weights on every rank, drawn from the run's seed."""
    video, source, architecture = recipe.video, recipe.model.text_weights, find_architecture(recipe.architecture)
    extractor, backbone = (pixel_input(video), None) if architecture.reads_pixels else video_source(recipe, shards)
    config = architecture.complete_config(recipe, shards)
    if video.feature_width not in (None, extractor.width):
        raise UserError(
            f"the recipe asks for features {video.feature_width} wide and would get them from {extractor}; "
            f"use `vidlang extract SHARDS --backbone {video.backbone}`, or --video.feature_width {extractor.width}"
        )
    text_weights = TextWeights.load(source) if source else None
    if source:
        tokenizer = TextTokenizer.pretrained(source)
        _warn_of_other_language(tokenizer, source, shards)
    if tokenizer is None:
        texts = [*_some_captions(shards), *architecture.other_texts(recipe, shards)]
        tokenizer = architecture.counted_tokenizer(recipe.model, texts)
    size = text_weights.vocabulary_size if text_weights else tokenizer.size
    spec = ModelSpec(recipe.architecture, config, recipe.data, video, size, extractor, False, _heads_for(recipe))
    spec = _with_categories(replace(spec, tower=new_tower(recipe, extractor)), recipe, shards)
    with seeded(recipe.trainer.seed):
        network = spec.build()
    network.backbone = backbone
    if network.towers is not None and config.query_bank:
        if not (captions := _some_captions(shards, config.query_bank)):
            raise UserError(f"model.query_bank is made of captions, and {shards.location} has none; leave it out")
        network.towers.fill_bank(captions)
    if text_weights:
        network.load_text_weights(text_weights)
    with seeded(recipe.trainer.seed):
        architecture.initialise_words(network, tokenizer)
        architecture.initialise(network, recipe, shards)
    spec = _noting_training(replace(spec, has_backbone=backbone is not None), recipe)
    model = holding_tower(SavedModel.of(network, spec, tokenizer), recipe)
    return with_adapters(_with_task(model, recipe, shards), recipe, is_new=True)


def video_source(recipe: Recipe, shards: ShardSet) -> tuple[Extractor, Backbone | None]:
    """Where a new model's features come from: a stored stream, or else a new backbone."""
    if (stored := features_for_new_model(recipe.video, shards)) is not None:
        return stored, None
    backbone = _new_backbone(recipe)
    return backbone.extractor, backbone


def adopted_model(saved: SavedModel, recipe: Recipe, shards: ShardSet, same_task: bool = False) -> SavedModel:
    """Saved weights under a recipe. They decide the sizes, the tokeniser and the extractor; the recipe the rest."""
    if saved.spec.architecture != recipe.architecture:
        raise UserError(
            f"the saved weights are a {saved.spec.architecture} and the recipe is for {recipe.architecture}"
        )
    if TOWER_NCE in recipe.trained_objectives and saved.spec.tower is None:
        raise UserError(f"the saved weights have no text tower for {TOWER_NCE}; leave out that objective, or --init")
    free = [*TRAINING_ONLY_KEYS, *(recipe.model.fine_tuning_keys if recipe.task else ())]
    model = replace(saved.spec.model, **{key: getattr(recipe.model, key) for key in free})
    for stage in recipe.stages:
        find_architecture(recipe.architecture).check_lengths(model, recipe.data_in(stage), recipe.video)
    spec = replace(saved.spec, model=model, data=recipe.data, video=recipe.video)
    weights = saved.weights
    if not same_task or (CATEGORY in _heads_for(recipe) and not _has_kinds(spec, recipe)):
        spec = _with_categories(spec, recipe, shards)
    if spec.categories != saved.spec.categories:
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(f"added.{CATEGORY}.")}
    new_heads = [name for name in _heads_for(recipe) if name not in spec.added]
    if new_heads or len(weights) < len(saved.weights):
        spec = replace(spec, added=[*spec.added, *new_heads])
        with seeded(recipe.trainer.seed):
            weights = SavedModel.of(spec.build(), spec, None).weights | weights
    adopted = with_backbone_if_needed(SavedModel(spec, weights, saved.tokenizer), shards, recipe.video.weights)
    adopted = holding_tower(replace(adopted, spec=_noting_training(adopted.spec, recipe)), recipe)
    return adopted if same_task else _with_task(adopted, recipe, shards)


def initialised_model(saved: SavedModel, recipe: Recipe, shards: ShardSet) -> SavedModel:
    model = with_adapters(adopted_model(saved.merged(), recipe, shards), recipe, is_new=False)
    warn_of_untrained_parts(saved.weights, "the model given to --init")
    asked = asdict(recipe.model)
    if others := [f"{key} {value}" for key, value in asdict(model.spec.model).items() if value != asked[key]]:
        log.warning(f"these model keys come from --init, not from the recipe: {', '.join(others)}")
    return model


def resized_model(saved: SavedModel, recipe: Recipe, shards: ShardSet) -> SavedModel:
    """A new model that keeps every saved tensor whose shape still fits."""
    model = new_model(recipe, shards, saved.text)
    known = saved.weights if saved.spec.lora == model.spec.lora else saved.merged().weights
    found = {name: known.get(name, known.get(unadapted_name(name))) for name in model.weights}
    kept = {name: t for name, t in found.items() if t is not None and t.shape == model.weights[name].shape}
    if len(kept) < len(model.weights):
        log.warning(f"{len(model.weights) - len(kept)} of the model's {len(model.weights)} tensors start afresh")
    return replace(model, weights=model.weights | kept)


def fetch(recipe: Recipe, backbone: bool = True) -> list[str]:
    """Download what `new_model` would into the libraries' caches, and return the names."""
    fetched = []
    if name := recipe.model.text_weights:
        TextWeights.load(name)
        TextTokenizer.pretrained(name)
        fetched.append(name)
    if name := tower_name(recipe, recipe.video.backbone):
        TextTower(name)
        fetched.append(name)
    architecture = find_architecture(recipe.architecture)
    fetched += architecture.fetch(recipe)
    if backbone and not architecture.reads_pixels:
        fetched += fetch_backbone(recipe.video.backbone, recipe.video.weights)
    return [name for name in dict.fromkeys(fetched) if name != RANDOM]


def _with_task(model: SavedModel, recipe: Recipe, shards: ShardSet) -> SavedModel:
    """With the head of the recipe's task and no other. A saved head stays if it is for the same task and classes."""
    before = model.spec.task
    body = {name: tensor for name, tensor in model.weights.items() if not (before and name.startswith("head."))}
    if recipe.task is None:
        return SavedModel(replace(model.spec, task=None), body, model.text)
    tuning = new_tuning(recipe.task, recipe.trained_objectives, shards, recipe.trainer.workers)
    spec = replace(model.spec, task=tuning)
    with seeded(recipe.trainer.seed):
        network = spec.build(model.text)
    fits = before and (before.config.name, before.classes) == (tuning.config.name, tuning.classes)
    load_matching(network, model.weights if fits else body)
    network.task.prepare()
    return SavedModel.of(network, spec, model.text)


def _heads_for(recipe: Recipe) -> list[str]:
    own = find_architecture(recipe.architecture).objectives
    # A matching objective has no head. Its name tells tasks what the model has learned, so a stage must really run it.
    run = {name for stage in recipe.stages.values() if stage.steps for name in stage.weights}
    return [name for name in recipe.objectives_beyond(own) if name in HEADS or name in run.intersection(MATCHING)]


def _has_kinds(spec: ModelSpec, recipe: Recipe) -> bool:
    return spec.categories.keys() == set(recipe.added.category_kinds)


def _with_categories(spec: ModelSpec, recipe: Recipe, shards: ShardSet) -> ModelSpec:
    """A saved head's categories stay if the shards have no others."""
    if CATEGORY not in _heads_for(recipe):
        return spec
    found = find_categories(recipe.added.category_kinds, shards)
    if _has_kinds(spec, recipe) and all(set(names) <= set(spec.categories[kind]) for kind, names in found.items()):
        return spec
    return replace(spec, categories=found)


def _warn_of_other_language(tokenizer: TextTokenizer, source: str, shards: ShardSet) -> None:
    if (share := tokenizer.unknown_share(_some_captions(shards, _LANGUAGE_RECORDS))) > _MOST_UNKNOWN:
        log.warning(
            f"the vocabulary of {source} cannot spell {share:.0%} of the captions' tokens; use univl/multilingual, "
            "or give --model.text_weights a model that knows their language"
        )


def _new_backbone(recipe: Recipe) -> Backbone:
    video = recipe.video
    with seeded(recipe.trainer.seed):
        backbone = build_backbone(video.backbone, video.weights, rate=video.rate, size=video.size, window=video.window)
    if is_random_unasked(video.backbone, video.weights) and not video.train_backbone:
        raise UserError(f"the {video.backbone} backbone starts random; add --video.train_backbone true")
    return backbone


def _noting_training(spec: ModelSpec, recipe: Recipe) -> ModelSpec:
    if spec.has_backbone and recipe.trains_backbone and has_parameters(spec.extractor):
        return replace(spec, extractor=replace(spec.extractor, weights=TRAINED))
    return spec


def _some_captions(shards: ShardSet, records: int = _COUNTED_RECORDS) -> list[str]:
    def captions_of(number: int) -> list[str]:
        try:
            return [caption.text for caption in shards[number].captions]
        except BadSample:
            return []  # Training names it when it meets it.

    with ThreadPoolExecutor(RECORDS_IN_FLIGHT if shards.is_remote else 1) as pool:
        return [text for texts in pool.map(captions_of, shards.spread(records)) for text in texts]
