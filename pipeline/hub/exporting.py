"""Exports, in the Hugging Face Hub's layout. Also finding the model that a path names."""

import json
import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, parse_versioned, publish, published
from datamodules.core.lazy import lazy
from datamodules.io import storage
from pipeline.checkpoint.checkpoint import Checkpoint, LoadedCheckpoint
from pipeline.checkpoint.state import STATE_NAME
from pipeline.checkpoint.store import CheckpointStore
from pipeline.core.naming import (
    CONFIG_NAME,
    TOKENIZER_NAME,
    WEIGHTS_NAME,
    download,
    is_hub_name,
    is_lightning_checkpoint,
    no_model_at,
    require_no_export,
)
from pipeline.core.readiness import Progress, warn_of_untrained_parts
from pipeline.core.weights import read_foreign_weights, read_lightning_checkpoint
from pipeline.distributed.cluster import Cluster
from pipeline.distributed.spread_files import SpreadFiles
from pipeline.hub.model_card import model_card
from pipeline.models.common.saved_model import ModelSpec, SavedModel
from pipeline.models.common.video_input import with_backbone
from pipeline.runs.run_folder import checkpoint_location
from pipeline.runs.state import LoopState
from pipeline.tokenizer import TextTokenizer

log = logging.getLogger("vidlang")

_FORMAT, FORMAT_VERSION = "vidlang-export", 2
LIGHTNING_KEY = "vidlang"
Location = str | os.PathLike[str]
CARD_NAME = "README.md"


@dataclass(frozen=True)
class Export:
    location: str

    def spec(self) -> ModelSpec:
        return ModelSpec.from_dict(self._fields())

    def progress(self) -> Progress | None:
        """None for imported weights, and for an export that does not say."""
        return Progress.from_dict(self._fields().get("progress"))

    def _fields(self) -> dict[str, Any]:
        config = Path(self.location) / CONFIG_NAME
        if not config.is_file():
            raise UserError(
                f"{self.location} has weights but no {CONFIG_NAME}; copy the whole export, or use `vidlang import`"
            )
        return parse_versioned(config.read_bytes(), str(config), _FORMAT, FORMAT_VERSION)

    def model(self, weights: dict[str, Tensor] | None = None) -> SavedModel:
        """`weights` are its own, if they have been read already."""
        spec, tokenizer = self.spec(), Path(self.location) / TOKENIZER_NAME
        text = TextTokenizer(tokenizer.read_text("utf-8")) if tokenizer.is_file() else None
        return SavedModel(spec, weights or read_foreign_weights(Path(self.location) / WEIGHTS_NAME), text)


@dataclass(frozen=True)
class LightningCheckpoint(Export):
    """A `.ckpt` file that a Trainer saved of one of our modules. With weight averaging, the average is its model."""

    @lazy
    def _content(self) -> dict[str, Any]:
        content = read_lightning_checkpoint(Path(self.location))
        if not isinstance(content, dict) or LIGHTNING_KEY not in content:
            raise UserError(f"{self.location} is no checkpoint of a vidlang module; for others, use `vidlang import`")
        return content

    def _fields(self) -> dict[str, Any]:
        return parse_versioned(self._content[LIGHTNING_KEY]["config"].encode(), self.location, _FORMAT, FORMAT_VERSION)

    def model(self, weights: dict[str, Tensor] | None = None) -> SavedModel:
        own, spec = self._content[LIGHTNING_KEY], self.spec()
        tensors = {key.removeprefix("network."): tensor for key, tensor in self._content["state_dict"].items()}
        model = SavedModel(spec, tensors | own["memory"], TextTokenizer(own["tokenizer"]))
        return SavedModel.of(model.build(), spec, model.text)  # With each tied tensor once.


def lightning_fields(model: SavedModel, memory: dict[str, Tensor], state: LoopState) -> dict[str, Any]:
    """What a `.ckpt` needs besides its weights to be a model. It is plain data, which loads without running code."""
    progress = Progress(state.step, state.total_steps, state.bad_steps, state.step >= state.total_steps)
    return {"config": _config_text(model, progress), "tokenizer": model.tokenizer.definition, "memory": memory}


def find_model(path: str | os.PathLike[str], *, best: bool = False) -> Export | Checkpoint:
    """An export, a Hub repository, one checkpoint, or a run: its newest whole checkpoint, or its best."""
    return _find(path, best)[0]


def _find(path: Location, best: bool) -> tuple[Export | Checkpoint, Progress | None]:
    found, run_finished = _locate(path), False
    if isinstance(found, CheckpointStore):
        store, found = found, _required(found.best() if best else found.newest_whole(), path)
        run_finished = best and store.steps()[-1] >= found.loop.total_steps
    elif isinstance(found, Checkpoint):
        found = found.verified()
    return found, _noted_progress(found, path, run_finished)


def _noted_progress(found: Export | Checkpoint, path: Location, run_finished: bool = False) -> Progress | None:
    """Warns of what a user should know before relying on these weights."""
    if isinstance(found, Export):
        progress = found.progress()
    else:
        loop = found.loop
        bad_steps = 0 if found.is_healthy else loop.bad_steps
        progress = Progress(loop.step, loop.total_steps, bad_steps, run_finished or loop.step >= loop.total_steps)
    for caution in progress.cautions if progress else ():
        log.warning(f"the model in {path} {caution}")
    return progress


def find_spec(path: Location) -> ModelSpec:
    """That of `find_model`'s model. Tensors are verified only if the answer depends on which checkpoint is whole."""
    found = _locate(path)
    if isinstance(found, CheckpointStore):
        return found.sole_spec() or _required(found.newest_whole(), path).spec()
    return found.spec()


def load_together(path: Location, cluster: Cluster) -> SavedModel:
    """`find_model`'s model on every rank. All must call it. If they see the same files, each reads only a share."""
    found = cluster.on_every_rank(lambda: _locate(path))
    seen = cluster.gather(_version_of(found))
    same_files = cluster.world_size > 1 and seen.count(seen[0]) == len(seen)

    def read() -> SavedModel:
        if isinstance(found, Export):
            _noted_progress(found, path)
            return found.model(_weights_read_together(found, cluster) if same_files else None)
        if not same_files:
            return find_model(path).model()
        if isinstance(found, Checkpoint):
            loaded: Checkpoint = LoadedCheckpoint.read(found.location, cluster)
        else:
            loaded = _required(found.load_newest(cluster), path)
        _noted_progress(loaded, path)
        return loaded.model()

    return cluster.on_every_rank(read)


def _version_of(found: Export | Checkpoint | CheckpointStore) -> object:
    if isinstance(found, Export):
        weights = storage.join(found.location, WEIGHTS_NAME)
        return storage.stat(weights) if Path(weights).is_file() else object()
    return found.fields["checksums"] if isinstance(found, Checkpoint) else found.steps()


def _weights_read_together(export: Export, cluster: Cluster) -> dict[str, Tensor] | None:
    size = cluster.on_first_rank(lambda: storage.stat(storage.join(export.location, WEIGHTS_NAME)).size)
    content = SpreadFiles(export.location, {WEIGHTS_NAME: size}, cluster).read(WEIGHTS_NAME)
    try:
        return dict(sorted(load(content).items()))  # The library's order differs between processes.
    except SafetensorError:
        return None  # `Export.model` words the refusal.


def _locate(path: Location) -> Export | Checkpoint | CheckpointStore:
    if isinstance(path, str) and is_hub_name(path):
        return Export(_downloaded(path))
    location = storage.absolute(os.fspath(path))
    if not storage.is_remote(location) and (Path(location) / WEIGHTS_NAME).is_file():
        return Export(location)
    if is_lightning_checkpoint(location):
        return LightningCheckpoint(location)
    if storage.exists(storage.join(location, STATE_NAME)):
        return Checkpoint.open(location)
    return CheckpointStore(checkpoint_location(location))


def _required(checkpoint: Checkpoint | None, path: Location) -> Checkpoint:
    if checkpoint is None:
        raise no_model_at(path)
    return checkpoint


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    best: bool = False,
    video_weights: Location | None = None,
) -> SavedModel:
    """Write a run's newest checkpoint, or its best, as safetensors with a config, a tokeniser and a model card.

    With `video_weights`, as for `load`, the export includes that backbone.
    """
    (found, progress), facts = _find(run, best), {}
    if isinstance(found, Checkpoint):
        facts = {"steps": found.loop.step, "records in its training set": found.fields["run"]["shards"]["records"]}
        facts |= {f"validation {name}": value for name, value in found.fields["validation"].items()}
    model = with_backbone(found.model().merged(), video_weights)
    write_export(model, Path(out), facts, progress)
    warn_of_untrained_parts(model.weights, os.fspath(run))
    return model


def write_export(
    model: SavedModel, folder: Path, facts: dict[str, Any] | None = None, progress: Progress | None = None
) -> None:
    require_no_export(folder)
    make_writable_folder(folder)
    with published(folder / WEIGHTS_NAME) as file:
        file.write(save({name: tensor.contiguous() for name, tensor in model.weights.items()}, {"format": "pt"}))
    if model.text is not None:
        publish(folder / TOKENIZER_NAME, model.text.definition)
    if not (folder / CARD_NAME).exists():
        publish(folder / CARD_NAME, model_card(model, facts or {}, progress))
    publish(folder / CONFIG_NAME, _config_text(model, progress))


def _config_text(model: SavedModel, progress: Progress | None) -> str:
    fields = {"format": _FORMAT, "version": FORMAT_VERSION, **model.spec.to_dict()}
    return json.dumps(fields | ({"progress": asdict(progress)} if progress else {}), indent=1)


def _downloaded(repository: str) -> str:
    # The config first, so that another library's model is refused before its weights are fetched.
    Export(download(repository, [CONFIG_NAME])).spec()
    return download(repository, [WEIGHTS_NAME, CONFIG_NAME, TOKENIZER_NAME])
