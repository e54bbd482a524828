"""A folder of checkpoints: what is in it, whose that is, and which is newest or best. Nothing here deletes any.

A checkpoint is `step-<n>/` with tensors, `tokenizer.json` and `state.json`. That last file is written last and
removed first, so it marks a whole checkpoint even on stores that cannot rename. While a folder is being written or
removed it holds a marker, without which a missing `state.json` would look the same as a copy that was cut short.
"""

from __future__ import annotations

import logging
import posixpath
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import torch

from datamodules.core.errors import UserError
from datamodules.core.files import publish
from datamodules.io import storage
from pipeline.checkpoint.checkpoint import Checkpoint, LoadedCheckpoint
from pipeline.checkpoint.state import STATE_NAME, TOKENIZER_NAME, DamagedCheckpoint, folder_name, state_text
from pipeline.distributed.cluster import Cluster
from pipeline.models.common.saved_model import ModelSpec
from pipeline.runs.run_folder import CONFIG_NAME, LOCK_NAME
from pipeline.runs.sealing import DamagedFile, seal, unseal
from pipeline.runs.state import Rollback

log = logging.getLogger("vidlang")

CLAIM_NAME, MARKER_NAME = ".run.json", ".unfinished.json"
CLAIM_FORMAT, MARKER_FORMAT = "vidlang-claim", "vidlang-unfinished"
SHARING_DELAY_SECONDS = 60.0
"""How long a network file system may take to show a new file on another host."""
_ALONE = Cluster(torch.device("cpu"))

C = TypeVar("C", bound=Checkpoint)


def make_parent(location: str) -> None:
    if storage.has_folders(location):
        storage.call("makedirs", posixpath.dirname(location), exist_ok=True)


def write_text(location: str, content: str) -> None:
    make_parent(location)
    if storage.is_remote(location):
        storage.call("pipe_file", location, content.encode())
    else:
        publish(Path(location), content)


@dataclass(frozen=True)
class Claim:
    """Which run a store belongs to."""

    run_id: str
    folder: str
    """The run folder of the latest job."""
    job: str = field(default_factory=lambda: secrets.token_hex(6))
    rollbacks: list[Rollback] = field(default_factory=list)
    """Also those that no checkpoint holds yet."""


class Kind(Enum):
    COMMITTED = auto()
    """The run's, by a `state.json` that is intact. Its other files have not been read."""
    UNFINISHED = auto()
    """What a job of the run left when it was killed during a save or a removal."""
    DAMAGED = auto()
    FOREIGN = auto()
    """Another run's or another program's."""


@dataclass(frozen=True)
class Entry:
    """One `step-<n>` in the store."""

    step: int
    location: str
    kind: Kind
    checkpoint: Checkpoint | None = None
    files: tuple[str, ...] = ()
    """Those that the run wrote there."""
    fault: str = ""


class CheckpointStore:
    def __init__(self, location: str, run_id: str | None = None) -> None:
        """Without `run_id`, the checkpoints that count are those of the run that has claimed the store, if any has."""
        self.location, self.run_id = location, run_id
        try:
            fsspec.url_to_fs(location)
        except (ImportError, ValueError) as error:
            raise UserError(f"cannot keep checkpoints at {location}: {error}") from error

    def location_of(self, step: int) -> str:
        return storage.join(self.location, folder_name(step))

    @property
    def claim_location(self) -> str:
        """A run folder's own store has it beside that folder's other files."""
        parent, name = posixpath.split(self.location)
        is_own = name == "checkpoints" and any(Path(parent, file).is_file() for file in (LOCK_NAME, CONFIG_NAME))
        return storage.join(parent if is_own else self.location, CLAIM_NAME)

    def claim(self) -> Claim | None:
        """None if it is missing or damaged, as the checkpoints themselves also name their run."""
        fields = _read_sealed(self.claim_location, CLAIM_FORMAT)
        return Claim(*(fields[name] for name in ("run_id", "folder", "job", "rollbacks"))) if fields else None

    def write_claim(self, claim: Claim) -> None:
        write_text(self.claim_location, seal(CLAIM_FORMAT, 1, asdict(claim)))

    def survey(self) -> list[Entry]:
        """Oldest first."""
        run_id = self.run_id or ((claim := self.claim()) and claim.run_id) or None
        names = [name for name in names_in(self.location) if re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name)]
        return [self.entry(step, run_id) for step in sorted(int(name[5:]) for name in names)]

    def entry(self, step: int, run_id: str | None) -> Entry:
        location = self.location_of(step)
        names, entry = names_in(location), partial(Entry, step, location)
        fault = f"{location} is damaged: {STATE_NAME} is missing"
        if STATE_NAME in names:
            try:
                checkpoint = Checkpoint.open(location)
                if run_id not in (None, checkpoint.run_id):
                    return entry(Kind.FOREIGN, checkpoint, fault=f"{location} belongs to another run")
                if checkpoint.step == step:
                    return entry(Kind.COMMITTED, checkpoint, tuple(checkpoint.fields["checksums"]))
                fault = f"{location} is damaged: {STATE_NAME} is that of step {checkpoint.step}"
            except DamagedCheckpoint as error:
                fault = str(error)
            except FileNotFoundError:  # A job that is running has just begun to remove it.
                return entry(Kind.FOREIGN, fault=fault)
        elif MARKER_NAME in names and (marker := _read_sealed(storage.join(location, MARKER_NAME), MARKER_FORMAT)):
            if run_id in (None, marker["run_id"]):
                return entry(Kind.UNFINISHED, files=tuple(marker["files"]))
            return entry(Kind.FOREIGN, fault=f"{location} belongs to another run")
        if TOKENIZER_NAME in names and any(name.endswith(".distcp") for name in names):
            return entry(Kind.DAMAGED, fault=fault)
        return entry(Kind.FOREIGN, fault=f"{location} is no checkpoint of vidlang's")

    def checkpoints(self) -> list[Checkpoint]:
        """The run's committed ones, oldest first."""
        return [entry.checkpoint for entry in self.survey() if entry.kind is Kind.COMMITTED and entry.checkpoint]

    def steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self.checkpoints()]

    def newest_whole(self) -> Checkpoint | None:
        """None if nothing was ever committed. A damaged checkpoint is reported and passed over."""
        return self._newest(lambda location: Checkpoint.open(location).verified(), _ALONE)

    def load_newest(self, cluster: Cluster, resuming: bool = False) -> LoadedCheckpoint | None:
        """As `newest_whole`, read by all ranks together. A run `resuming` in this store also gets its moments."""
        read = partial(LoadedCheckpoint.read, cluster=cluster, with_moments=resuming)
        return cluster.on_every_rank(lambda: self._newest(read, cluster))

    def sole_spec(self) -> ModelSpec | None:
        """The model that every checkpoint here describes, if they agree. No tensor is read."""
        readable = self.checkpoints()
        agree = readable and all(other.fields["model"] == readable[0].fields["model"] for other in readable)
        return readable[0].spec() if agree else None

    def _newest(self, open_whole: Callable[[str], C], cluster: Cluster) -> C | None:
        faults = []
        for entry in reversed(cluster.on_first_rank(self.survey)):
            if entry.kind is Kind.DAMAGED:
                faults.append(entry.fault)
            elif entry.kind is Kind.COMMITTED:
                try:
                    checkpoint = open_whole(entry.location)
                except DamagedCheckpoint as error:
                    faults.append(str(error))
                    continue
                for fault in faults if cluster.rank == 0 else ():
                    log.warning(f"{fault}; using the checkpoint of step {entry.step} instead")
                return checkpoint
        if faults:
            raise DamagedCheckpoint(
                f"no checkpoint is whole ({'; '.join(faults)}). Restore one, or add --start_over to train again from "
                "step 0, which keeps the old files"
            )
        return None

    def best(self) -> Checkpoint | None:
        ranked = best_first(checkpoints := self.checkpoints())
        if not ranked and checkpoints:
            raise UserError(f"no checkpoint in {self.location} was validated, so none is best; train with --val_shards")
        return ranked[0].verified() if ranked else self.newest_whole()

    def commit(self, step: int, fields: dict[str, Any]) -> None:
        write_text(storage.join(self.location_of(step), STATE_NAME), state_text(fields))

    def require_shared(self, cluster: Cluster) -> None:
        """Refuse a folder that rank 0 cannot write, or in which some rank does not see what rank 0 wrote."""
        probe = storage.join(self.location, cluster.on_first_rank(self._write_probe))

        def look() -> None:
            for _ in range(round(SHARING_DELAY_SECONDS / 0.2)):
                if storage.exists(probe):
                    return
                time.sleep(0.2)
            raise UserError(
                f"rank {cluster.rank} does not see rank 0's files in {self.location}, so no checkpoint would "
                "be whole; put --out or --checkpoint.folder on storage that all hosts share"
            )

        try:
            cluster.on_every_rank(look)
        finally:
            if cluster.rank == 0:
                with suppress(FileNotFoundError):
                    storage.call("rm_file", probe)

    def _write_probe(self) -> str:
        name = f".probe-{secrets.token_hex(4)}"  # New, so that no host has cached its absence.
        storage.make_folder(self.location)
        write_text(storage.join(self.location, name), "probe")
        return name


def best_first(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return sorted((c for c in checkpoints if c.score is not None), key=lambda c: -(c.score or 0))


def names_in(location: str) -> list[str]:
    try:
        paths = storage.call("ls", location, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [posixpath.basename(path.rstrip("/")) for path in paths]


def _read_sealed(location: str, kind: str) -> dict[str, Any] | None:
    try:
        return unseal(storage.read_file(location), location, kind, 1)
    except (FileNotFoundError, DamagedFile):
        return None
