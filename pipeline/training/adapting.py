"""What a recipe adds to a model before it trains: a text tower, and LoRA adapters."""

from dataclasses import replace

from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.backbones.catalogue import is_tower
from pipeline.backbones.towers.frozen import TowerSpec
from pipeline.backbones.towers.text import has_both_towers
from pipeline.config.model import AUTO_TOWER
from pipeline.config.parsing import require_known
from pipeline.config.schema import Recipe
from pipeline.core.devices import seeded
from pipeline.core.weights import MEMORY, is_within, named_tensors
from pipeline.layers.adapters import adaptable_layers, unadapted_name
from pipeline.models.common.saved_model import SavedModel
from pipeline.training.optimizer import NEW_PARTS


def tower_name(recipe: Recipe, backbone: str) -> str | None:
    """`auto` is the backbone's own text tower or, if it has none, the model of `model.text_weights`."""
    if (name := recipe.model.text_tower) != AUTO_TOWER:
        return name
    if "+" not in backbone and is_tower(backbone) and has_both_towers(backbone):
        return backbone
    if recipe.model.text_weights is None:
        raise UserError(f"{backbone} has no text tower; name one with --model.text_tower")
    return recipe.model.text_weights


def new_tower(recipe: Recipe, extractor: Extractor) -> TowerSpec | None:
    if (name := tower_name(recipe, extractor.name)) is None:
        return None
    tower = TowerSpec.of(name, recipe.model.text_tower_precision)
    return replace(tower, is_aligned=(tower.weights, tower.width) == (extractor.weights, extractor.width))


def holding_tower(model: SavedModel, recipe: Recipe) -> SavedModel:
    """With the text tower among its weights, if the recipe trains it."""
    tower = model.spec.tower
    if tower is None or tower.is_held or not recipe.model.train_text_tower:
        return model
    weights = {f"towers.text.{name}": tensor.detach() for name, tensor in named_tensors(tower.load()).items()}
    return SavedModel(replace(model.spec, tower=replace(tower, is_held=True)), model.weights | weights, model.text)


def with_adapters(model: SavedModel, recipe: Recipe, is_new: bool) -> SavedModel:
    """They start at zero, so the model computes what it did."""
    if not (config := recipe.lora).rank:
        return model
    if is_new and not config.parts:
        raise UserError(
            "LoRA freezes the parts that it adapts, and some of a new model's are random; name those that are "
            "pre-trained, as in --lora.parts [text_encoder], or start from a trained model with --init"
        )
    idle = ["backbone"] * (not recipe.trains_backbone) + ["towers"] * (not recipe.model.train_text_tower)
    layers = [name for name in adaptable_layers(model.build()) if name.split(".")[0] not in (*NEW_PARTS, *idle)]
    whole = ["towers.text" if is_within(name, "towers") else name.split(".")[0] for name in layers]
    inner = [part for part in config.parts if any(is_within(name, part) for name in layers)]
    require_known(set(config.parts) - set(inner), dict.fromkeys(whole), "", "part with layers that LoRA can adapt,")
    if not layers:
        raise UserError("this model has no transformer layer that trains, so LoRA has nothing to adapt; leave it out")
    spec = replace(model.spec, lora=replace(config, parts=config.parts or list(dict.fromkeys(whole))))
    with seeded(recipe.trainer.seed):
        fresh = SavedModel.of(spec.build(model.text), spec, model.text).weights
    # A momentum copy starts with the adapters of the network that it follows.
    weights = {n: model.weights.get(unadapted_name(n), fresh.get(n.removeprefix(MEMORY))) for n in fresh}
    return SavedModel(
        spec, {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}, model.text
    )
