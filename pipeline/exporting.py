"""Exports: `model.safetensors`, `config.json` and `tokenizer.json`. Also finding the model that a path names."""

import json
import os
from pathlib import Path

from safetensors.torch import save

from datamodules.errors import UserError
from datamodules.files import make_writable_folder, parse_versioned, publish, published
from datamodules.shards import storage
from pipeline.saved_model import ModelSpec, SavedModel
from pipeline.tokenizer import TextTokenizer
from pipeline.training.checkpoint_store import STATE_NAME, Checkpoint, CheckpointStore
from pipeline.training.run_folder import checkpoint_location
from pipeline.weights import read_foreign_weights

FORMAT_VERSION = 1
WEIGHTS_NAME, CONFIG_NAME, TOKENIZER_NAME = "model.safetensors", "config.json", "tokenizer.json"


def load(path: str | os.PathLike[str], *, best: bool = False) -> SavedModel:
    """The model in an export, in one checkpoint, or in a run: its newest whole checkpoint, or its best."""
    location = storage.absolute(os.fspath(path))
    if not storage.is_remote(location) and (Path(location) / WEIGHTS_NAME).is_file():
        return _read_export(Path(location))
    if storage.exists(storage.join(location, STATE_NAME)):
        checkpoint: Checkpoint | None = Checkpoint.open(location).verified()
    else:
        store = CheckpointStore(checkpoint_location(location))
        checkpoint = store.best() if best else store.newest_whole()
    if checkpoint is None:
        raise UserError(f"{path} is not an export, a checkpoint, or a run that has saved one; check the path")
    return checkpoint.model()


def export(run: str | os.PathLike[str], out: str | os.PathLike[str], *, best: bool = False) -> SavedModel:
    model = load(run, best=best)
    write_export(model, Path(out))
    return model


def write_export(model: SavedModel, folder: Path) -> None:
    if taken := [name for name in (WEIGHTS_NAME, CONFIG_NAME, TOKENIZER_NAME) if (folder / name).exists()]:
        raise UserError(f"{folder} already holds {taken[0]}; choose another --out, or delete it first")
    make_writable_folder(folder)
    with published(folder / WEIGHTS_NAME) as file:
        file.write(save({name: tensor.contiguous() for name, tensor in model.weights.items()}, {"format": "pt"}))
    if model.text is not None:
        publish(folder / TOKENIZER_NAME, model.text.definition)
    fields = {"format": "vidlang-export", "version": FORMAT_VERSION, **model.spec.to_dict()}
    publish(folder / CONFIG_NAME, json.dumps(fields, indent=1))


def _read_export(folder: Path) -> SavedModel:
    config, tokenizer = folder / CONFIG_NAME, folder / TOKENIZER_NAME
    if not config.is_file():
        raise UserError(f"{folder} has weights but no {CONFIG_NAME}; copy the whole export, or use `vidlang import`")
    spec = ModelSpec.from_dict(parse_versioned(config.read_bytes(), str(config), "vidlang-export", FORMAT_VERSION))
    text = TextTokenizer(tokenizer.read_text("utf-8")) if tokenizer.is_file() else None
    return SavedModel(spec, read_foreign_weights(folder / WEIGHTS_NAME), text)
