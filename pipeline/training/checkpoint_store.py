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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from datamodules.errors import UserError
from datamodules.files import parse_versioned, publish
from datamodules.shards import storage
from pipeline.config.sections import CheckpointConfig
from pipeline.saved_model import ModelSpec, SavedModel
from pipeline.tokenizer import TextTokenizer
from pipeline.training.checkpoint_format import WEIGHTS, read_tensors
from pipeline.training.cluster import Cluster
from pipeline.training.state import LoopState

log = logging.getLogger("vidlang")

FORMAT_VERSION = 1
STATE_NAME, TOKENIZER_NAME = "state.json", "tokenizer.json"
SHARING_DELAY_SECONDS = 60.0
"""How long a network file system may take to show a new file on another host."""
_DAMAGED_NAME = "state.damaged.json"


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
        weights = {key.partition("/")[2]: value for key, value in read_tensors(self.location, [WEIGHTS]).items()}
        text = TextTokenizer(storage.read_file(storage.join(self.location, TOKENIZER_NAME)).decode())
        return SavedModel(self.spec(), weights, text)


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

    def newest_whole(self, set_damaged_aside: bool = False) -> Checkpoint | None:
        """None if nothing was ever committed. A damaged checkpoint is reported and passed over, never deleted."""
        faults = {}
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.open(self.location_of(step)).verified()
            except DamagedCheckpoint as error:
                faults[step] = str(error)
                continue
            for damaged, fault in faults.items():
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
