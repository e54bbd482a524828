"""A folder of checkpoints: which are whole, which is newest or best, and which to keep.

A checkpoint is `step-<n>/` with tensors, `tokenizer.json` and `state.json`. That last file is written last and
removed first, so it marks a whole checkpoint even on stores that cannot rename. It lists the others' checksums.
"""

from __future__ import annotations

import json
import logging
import posixpath
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import torch
from torch import Tensor

from datamodules.errors import StorageError, UserError
from datamodules.files import parse_versioned, publish
from datamodules.shards import storage
from pipeline.config.sections import CheckpointConfig
from pipeline.saved_model import ModelSpec, SavedModel
from pipeline.tokenizer import TextTokenizer
from pipeline.training.checkpoint_format import METADATA_NAME, WEIGHTS, decode_tensors, parse_metadata, read_tensors
from pipeline.training.cluster import Cluster
from pipeline.training.optimizer import MOMENTS
from pipeline.training.spread_files import SpreadFiles
from pipeline.training.state import LoopState

log = logging.getLogger("vidlang")

FORMAT_VERSION = 1
STATE_NAME, TOKENIZER_NAME = "state.json", "tokenizer.json"
SHARING_DELAY_SECONDS = 60.0
"""How long a network file system may take to show a new file on another host."""
_DAMAGED_NAME = "state.damaged.json"
_ALONE = Cluster(torch.device("cpu"))

C = TypeVar("C", bound="Checkpoint")


class DamagedCheckpoint(UserError):
    pass


def checksum(location: str) -> int:
    value = 0
    with fsspec.url_to_fs(location)[0].open(location, "rb") as file:
        while block := file.read(2**24):
            value = zlib.crc32(block, value)
    return value


def write_text(location: str, content: str) -> None:
    if storage.is_remote(location):
        fsspec.url_to_fs(location)[0].pipe_file(location, content.encode())
    else:
        publish(Path(location), content)


@dataclass(frozen=True)
class Checkpoint:
    location: str
    fields: dict[str, Any]

    @classmethod
    def open(cls, location: str) -> Checkpoint:
        path = storage.join(location, STATE_NAME)
        content = storage.read_file(path)
        try:
            json.loads(content)
        except ValueError as error:
            raise DamagedCheckpoint(f"{location} is damaged: {STATE_NAME} is not JSON") from error
        return cls(location, parse_versioned(content, path, "vidlang-checkpoint", FORMAT_VERSION))

    @property
    def loop(self) -> LoopState:
        return LoopState(**self.fields["loop"])

    @property
    def score(self) -> float | None:
        """Higher is better: its task's merit or else the sum of its validation recalls, if it was validated."""
        if (merit := self.fields.get("merit")) is not None:
            return merit
        recalls = [value for name, value in self.fields["validation"].items() if name.startswith("R@")]
        return sum(recalls) if recalls else None

    @property
    def is_milestone(self) -> bool:
        """By the `keep_every` that it was saved under, so that a later job without that flag does not delete it."""
        every = self.fields["run"]["recipe"]["checkpoint"]["keep_every"]
        return bool(every) and self.loop.step % every == 0

    def is_within_stage(self, state: LoopState) -> bool:
        """Whether a run that goes on from `state` is still in the stage that saved this, and so keeps its moments."""
        name, steps = state.stage_of(state.step)
        return self.fields["stage"] == name and state.step > steps.start

    def verified(self) -> Checkpoint:
        for name, expected in self.fields["checksums"].items():
            try:
                fault = None if checksum(storage.join(self.location, name)) == expected else "has changed"
            except FileNotFoundError:
                fault = "is missing"
            if fault:
                raise DamagedCheckpoint(f"{self.location} is damaged: {name} {fault}")
        return self

    def spec(self) -> ModelSpec:
        return ModelSpec.from_dict(self.fields["model"])

    def model(self) -> SavedModel:
        weights = _weights_among(read_tensors(self.location, [WEIGHTS]))
        text = TextTokenizer(storage.read_file(storage.join(self.location, TOKENIZER_NAME)).decode())
        return SavedModel(self.spec(), weights, text)

    def take_moments(self) -> dict[str, Tensor]:
        """The optimiser's, by checkpoint key."""
        return read_tensors(self.location, MOMENTS)


@dataclass(frozen=True)
class LoadedCheckpoint(Checkpoint):
    """Verified and in memory, so that nothing more is read from the store."""

    weights: dict[str, Tensor] = field(repr=False)
    moments: dict[str, Tensor] = field(repr=False)
    tokenizer: str = field(repr=False)

    @classmethod
    def read(cls, location: str, cluster: Cluster, with_moments: bool = False) -> LoadedCheckpoint:
        """Each rank reads an equal share of the bytes, once. All must call it, and all get the same result or error."""
        fields = cluster.on_first_rank(lambda: Checkpoint.open(location).fields)
        # In the order in which they are needed.
        names = list(dict.fromkeys([TOKENIZER_NAME, METADATA_NAME, *sorted(fields["checksums"])]))
        # Only rank 0 may call a file missing. A host that does not see it yet must not cost the run a checkpoint.
        files = SpreadFiles(location, cluster.on_first_rank(lambda: _sizes(location, names)), cluster)

        def decode() -> LoadedCheckpoint:
            for name, expected in fields["checksums"].items():
                if files.checksums[name] != expected:
                    raise DamagedCheckpoint(f"{location} is damaged: {name} has changed")
            tokenizer, metadata = files.read(TOKENIZER_NAME), parse_metadata(files.read(METADATA_NAME), location)
            tensors = decode_tensors(location, metadata, [WEIGHTS, *(MOMENTS if with_moments else ())], files.read)
            moments = {key: value for key, value in tensors.items() if key.partition("/")[0] in MOMENTS}
            return cls(location, fields, _weights_among(tensors), moments, tokenizer.decode())

        return cluster.on_every_rank(decode)

    def model(self) -> SavedModel:
        return SavedModel(self.spec(), self.weights, TextTokenizer(self.tokenizer))

    def take_moments(self) -> dict[str, Tensor]:
        """They are not kept here, being twice the size of the weights. A second call reads them from the store."""
        moments = self.moments.copy()
        self.moments.clear()
        return moments or super().take_moments()


def _sizes(location: str, names: list[str]) -> dict[str, int]:
    sizes = {}
    for name in names:
        try:
            sizes[name] = storage.stat(storage.join(location, name)).size
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{location} is damaged: {name} is missing") from None
        except OSError as error:
            raise StorageError(f"could not read {storage.join(location, name)}: {error!r}") from error
    return sizes


def _weights_among(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.partition("/")[0] == WEIGHTS}


def _best_first(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return sorted((c for c in checkpoints if c.score is not None), key=lambda c: -(c.score or 0))


class CheckpointStore:
    def __init__(self, location: str) -> None:
        self.location = location
        try:
            self._files: Any = fsspec.url_to_fs(location)[0]
        except (ImportError, ValueError) as error:
            raise UserError(f"cannot keep checkpoints at {location}: {error}") from error

    def location_of(self, step: int) -> str:
        return storage.join(self.location, f"step-{step:08d}")

    def steps(self) -> list[int]:
        """Of the committed checkpoints, oldest first."""
        return [step for step in self._folders() if self._has(step, STATE_NAME)]

    def newest_whole(self) -> Checkpoint | None:
        """None if nothing was ever committed. A damaged checkpoint is reported and passed over, never deleted."""
        return self._newest(lambda location: Checkpoint.open(location).verified(), _ALONE, set_damaged_aside=False)

    def load_newest(self, cluster: Cluster, resuming: bool = False) -> LoadedCheckpoint | None:
        """As `newest_whole`, read by all ranks together. A run `resuming` in this store also gets its moments."""
        read = partial(LoadedCheckpoint.read, cluster=cluster, with_moments=resuming)
        return cluster.on_every_rank(lambda: self._newest(read, cluster, set_damaged_aside=resuming))

    def sole_spec(self) -> ModelSpec | None:
        """The model that every checkpoint here describes, if they agree. No tensor is read."""
        readable = self._readable()
        agree = readable and all(other.fields["model"] == readable[0].fields["model"] for other in readable)
        return readable[0].spec() if agree else None

    def _newest(self, open_whole: Callable[[str], C], cluster: Cluster, set_damaged_aside: bool) -> C | None:
        faults = {}
        for step in reversed(cluster.on_first_rank(self.steps)):
            try:
                checkpoint = open_whole(self.location_of(step))
            except DamagedCheckpoint as error:
                faults[step] = str(error)
                continue
            for damaged, fault in faults.items() if cluster.rank == 0 else ():
                log.warning(f"{fault}; using the checkpoint of step {step} instead")
                if set_damaged_aside:  # So that retention does not count it among those it keeps.
                    self._files.mv(*(storage.join(self.location_of(damaged), n) for n in (STATE_NAME, _DAMAGED_NAME)))
            return checkpoint
        if faults:
            raise UserError(f"no checkpoint is whole ({'; '.join(faults.values())}); restore one, or use a new --out")
        return None

    def best(self) -> Checkpoint | None:
        ranked = _best_first(self._readable())
        if not ranked and self.steps():
            raise UserError(f"no checkpoint in {self.location} was validated, so none is best; train with --val_shards")
        return ranked[0].verified() if ranked else None

    def _readable(self) -> list[Checkpoint]:
        checkpoints = []
        for step in self.steps():
            try:
                checkpoints.append(Checkpoint.open(self.location_of(step)))
            except DamagedCheckpoint as error:
                log.warning(error)
        return checkpoints

    def commit(self, step: int, fields: dict[str, Any]) -> None:
        state = {"format": "vidlang-checkpoint", "version": FORMAT_VERSION, **fields}
        write_text(storage.join(self.location_of(step), STATE_NAME), json.dumps(state, indent=1))

    def prune(self, config: CheckpointConfig) -> None:
        """Remove what retention does not keep, and what a killed save left. No save may be under way."""
        readable = self._readable()
        kept = [*readable[-config.keep_last :], *_best_first(readable)[: config.keep_best]]
        keep = {checkpoint.loop.step for checkpoint in (*kept, *(c for c in readable if c.is_milestone))}
        for step in self._folders():
            if step not in keep and not self._has(step, _DAMAGED_NAME):
                self.remove(step)

    def remove(self, step: int) -> None:
        location = self.location_of(step)
        if self._has(step, STATE_NAME):
            self._files.rm_file(storage.join(location, STATE_NAME))
        if storage.is_remote(location):
            # By name, because fsspec's recursive removal takes brackets in a path for a pattern.
            for file in self._files.find(location):
                self._files.rm_file(file)
        elif Path(location).is_dir():
            shutil.rmtree(location)

    def require_shared(self, cluster: Cluster) -> None:
        """Refuse a folder that rank 0 cannot write, or in which some rank does not see what rank 0 wrote."""
        name = cluster.on_first_rank(self._write_probe)
        probe = storage.join(self.location, name)

        def look() -> None:
            deadline = time.monotonic() + SHARING_DELAY_SECONDS
            while not self._files.exists(probe):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"rank {cluster.rank} does not see rank 0's files in {self.location}, so no checkpoint would "
                        "be whole; put --out or --checkpoint.folder on storage that all hosts share"
                    )
                time.sleep(0.2)
                self._files.invalidate_cache()

        try:
            cluster.on_every_rank(look)
        finally:
            if cluster.rank == 0:
                self._files.rm_file(probe)

    def _write_probe(self) -> str:
        name = f".probe-{secrets.token_hex(4)}"  # New, so that no host has cached its absence.
        try:
            self._files.makedirs(self.location, exist_ok=True)
            write_text(storage.join(self.location, name), "probe")
        except Exception as error:  # Each fsspec backend raises its own client's errors.
            raise UserError(f"cannot write to {self.location} ({error}); check --checkpoint.folder") from error
        return name

    def _has(self, step: int, name: str) -> bool:
        return self._files.exists(storage.join(self.location_of(step), name))

    def _folders(self) -> list[int]:
        self._files.invalidate_cache()
        try:
            names = [posixpath.basename(path.rstrip("/")) for path in self._files.ls(self.location, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))
