"""`import`: the authors' checkpoint to an export."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.config.parsing import flatten
from pipeline.core.devices import seeded
from pipeline.core.weights import load_matching
from pipeline.hub.exporting import write_export
from pipeline.layers.pretrained import translate
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.saved_model import ModelSpec, SavedModel
from pipeline.models.common.video_input import AUTHORS_WEIGHTS, pixel_input, with_backbone


@dataclass(frozen=True)
class ImportReport:
    model: SavedModel
    missing: list[str]
    unexpected: list[str]


def import_checkpoint(
    architecture: str,
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    heads: int | None = None,
    tokenizer: str | None = None,
    allow_missing: bool = False,
    video_weights: str | os.PathLike[str] | None = None,
) -> ImportReport:
    """Convert the authors' checkpoint. A `config.json` beside it gives the sizes that shapes cannot."""
    path, model_class = Path(checkpoint), find_architecture(architecture)
    tensors = {_current_name(key): tensor for key, tensor in model_class.read_checkpoint(path).items()}
    settings = _settings_beside(path) | ({"num_attention_heads": heads} if heads else {})
    conversion = model_class.convert_checkpoint(tensors, settings)

    wanted = {name for names in conversion.keys.values() for name in names}
    missing = sorted(wanted - tensors.keys())
    unexpected = sorted(
        k for k in tensors.keys() - wanted - conversion.tied.keys() if not k.startswith(conversion.unused)
    )
    absent_parts = tuple(part for part in conversion.optional if not any(key.startswith(part) for key in tensors))
    if not allow_missing and any(not key.startswith(absent_parts) for key in missing):
        raise UserError(
            f"{path} lacks {len(missing)} tensors; pass --allow_missing to start those from random values.\n"
            f"Missing: {', '.join(missing)}\nUnexpected: {', '.join(unexpected) or 'none'}"
        )
    for copy, original in conversion.tied.items():
        if copy in tensors and original in tensors and not torch.equal(tensors[copy], tensors[original]):
            raise UserError(f"{copy} differs from {original}, and {architecture} ties them; this file is another model")

    video = conversion.video
    extractor = Extractor(
        video.backbone, AUTHORS_WEIGHTS, conversion.feature_width, video.rate, video.size, video.window
    )
    if model_class.reads_pixels:
        extractor = pixel_input(video)
    spec = ModelSpec(
        architecture, conversion.model, conversion.data, video, conversion.vocabulary_size, extractor, False
    )
    with seeded(0):
        network = spec.build()
    for parts in conversion.keys.values():
        if len({tensors[name].shape[1:] for name in parts if name in tensors}) > 1:
            raise UserError(f"{' and '.join(parts)} in {path} have shapes that do not fit each other")
    weights = {name: conversion.reshaped(tensor) for name, tensor in translate(tensors, conversion.keys).items()}
    if misshapen := [name for name in load_matching(network, weights) if name in weights]:
        raise UserError(f"{conversion.keys[misshapen[0]][0]} in {path} has a shape that does not fit the other tensors")

    name = tokenizer or conversion.tokenizer
    text = model_class.imported_tokenizer(name, path, spec.vocabulary_size)
    if text and text.size > spec.vocabulary_size:
        raise UserError(
            f"{name} has {text.size} tokens and the weights {spec.vocabulary_size}; name another --tokenizer"
        )
    model = with_backbone(SavedModel.of(network, spec, text), video_weights)
    write_export(model, Path(out))
    return ImportReport(model, missing, unexpected)


def _current_name(key: str) -> str:
    """Without a DistributedDataParallel wrapper's prefix, and with today's names for a norm's tensors."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key.removeprefix("module.")))


def _settings_beside(checkpoint: Path) -> dict[str, Any]:
    """The file's whole numbers, and all that its sections hold, under keys such as `video.num_heads`."""
    path = checkpoint.with_name("config.json")
    if not path.is_file():
        return {}
    try:
        settings = flatten(json.loads(path.read_bytes()))
        return {key: value for key, value in settings.items() if isinstance(value, int) or "." in key}
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}); correct it or move it away") from error
