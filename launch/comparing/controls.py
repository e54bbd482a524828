"""The rows that a claim is measured against: no pre-training, zero-shot towers, and a plain dual encoder."""

from dataclasses import asdict
from typing import Any

from pipeline.config.parsing import flatten
from pipeline.config.schema import Recipe

NO_PRETRAINING, ZERO_SHOT, DUAL_ENCODER = CONTROLS = ("no_pretraining", "zero_shot", "dual_encoder")
ZERO_SHOT_TASKS = ("retrieval", "classification")

_WITHOUT_FEATURES = ("clipbert", "vatt", DUAL_ENCODER)
_TOWER_KEYS = ("text_tower", "text_tower_precision", "text_weights")
_ENCODER_KEYS = ("text_weights", "width", "heads", "feedforward_width", "text_layers")
_SOURCE_KEYS = ("features", "backbone", "weights", "train_backbone", "rate", "size", "window")


def baseline_for(control: str, recipe: Recipe) -> tuple[str, dict[str, Any]] | None:
    """The recipe and overrides of a dual encoder with this model's text weights and features, if it can have one."""
    model = recipe.model
    if recipe.architecture in _WITHOUT_FEATURES or (control == ZERO_SHOT and not model.text_tower):
        return None
    keys = [key for key in (_TOWER_KEYS if model.text_tower else _ENCODER_KEYS) if hasattr(model, key)]
    video = {key: value for key, value in asdict(recipe.video).items() if key in _SOURCE_KEYS}
    overrides = flatten({"model": {key: getattr(model, key) for key in keys}, "video": video})
    if model.text_tower and control == DUAL_ENCODER:
        overrides["model.train_text_tower"] = model.train_text_tower
    return f"{DUAL_ENCODER}/{'modern' if model.text_tower else 'small'}", overrides
