"""The one place that deletes or moves anything in a checkpoint folder.

It deletes only what this run wrote and has replaced with a checkpoint that is verified and good, and what a killed
save or removal of this run left. Anything else that is in the way is moved to `set-aside/`. Only rank 0 has a Keeper.
"""

from __future__ import annotations

import itertools
import logging
import posixpath
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import fsspec

from datamodules.core.errors import UserError
from datamodules.io import storage
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.checkpoint.state import METADATA_NAME, STATE_NAME, TOKENIZER_NAME, folder_name, tensor_file
from pipeline.checkpoint.store import (
    MARKER_FORMAT,
    MARKER_NAME,
    CheckpointStore,
    Claim,
    Entry,
    Kind,
    best_first,
    make_parent,
    names_in,
    write_text,
)
from pipeline.config.sections import CheckpointConfig
from pipeline.runs.run_folder import ASIDE_NAME
from pipeline.runs.sealing import seal
from pipeline.runs.state import LoopState, Rollback

log = logging.getLogger("vidlang")

_SCRATCH = (f"{METADATA_NAME}.tmp", *(f".{name}.partial" for name in (STATE_NAME, TOKENIZER_NAME, MARKER_NAME)))
"""What a file is called until it is whole."""


def replaced(
    checkpoints: list[Checkpoint], config: CheckpointConfig, state: LoopState, verified: Collection[int]
) -> list[Checkpoint]:
    """Those of a run's checkpoints, oldest first, that may be deleted. `verified` are the steps known to be whole."""
    # Those after the last healthy step may hold a ruined model, so they push no other out.
    settled = [one for one in checkpoints if one.step <= state.healthy_step]
    last_good = max((one.step for one in settled if one.step in verified and one.is_good(state)), default=0)
    kept = {one.step for one in (*settled[-config.keep_last :], *best_first(settled)[: config.keep_best])}
    return [one for one in settled if one.step < last_good and one.step not in kept and not one.is_milestone]


class Keeper:
    def __init__(self, store: CheckpointStore, config: CheckpointConfig, claim: Claim) -> None:
        self._store, self._config, self._claim = CheckpointStore(store.location, claim.run_id), config, claim
        self._verified: set[int] = set()
        self._named: set[str] = set()

    def take_over(self) -> None:
        """From now on an earlier job that still saves here is stopped before it changes anything."""
        if self._store.claim() is None and storage.exists(location := self._store.claim_location):
            log.warning(f"{location} is damaged; it is moved to {set_aside(*posixpath.split(location))}")
        self._store.write_claim(self._claim)

    def note_rollbacks(self, rollbacks: list[Rollback]) -> None:
        self._require_claim()
        self._claim = replace(self._claim, rollbacks=list(rollbacks))
        self._store.write_claim(self._claim)

    def go_on_from(self, step: int, why: str) -> None:
        """Set the run's later checkpoints aside. That of `step` has been verified, unless `step` is 0."""
        self._require_claim()
        self._verified = {earlier for earlier in self._verified if earlier < step} | {step}
        for entry in reversed(self._store.survey()):  # So that a kill leaves a run that can go on.
            if entry.step > step and entry.kind in (Kind.COMMITTED, Kind.DAMAGED):
                self._set_aside(folder_name(entry.step), entry.fault or f"{entry.location} {why}")

    def begin_save(self, step: int, ranks: int) -> None:
        self._require_claim()
        entry = self._store.entry(step, self._claim.run_id)
        if entry.kind is Kind.UNFINISHED:
            self._delete(entry)
        if names_in(entry.location):
            self._set_aside(folder_name(step), entry.fault or f"{entry.location} is in the way")
        self._mark(entry.location, [METADATA_NAME, TOKENIZER_NAME, *map(tensor_file, range(ranks))])

    def end_save(self, step: int) -> None:
        """Its files have been read back for their checksums, and it is committed."""
        self._verified.add(step)
        _remove(self._store.location_of(step), [MARKER_NAME])

    def abandon_save(self, step: int) -> None:
        if (entry := self._store.entry(step, self._claim.run_id)).kind is Kind.UNFINISHED:
            self._delete(entry)

    def prune(self, state: LoopState) -> None:
        """No save may be under way."""
        self._require_claim()
        entries = self._store.survey()
        own = [entry.checkpoint for entry in entries if entry.kind is Kind.COMMITTED and entry.checkpoint]
        steps = {checkpoint.step for checkpoint in replaced(own, self._config, state, self._verified)}
        for entry in entries:
            if entry.kind is Kind.UNFINISHED or entry.step in steps:
                self._delete(entry)
            elif entry.fault and entry.fault not in self._named and not _remove_if_empty(entry.location):
                self._named.add(entry.fault)
                log.warning(f"{entry.fault}; it is left alone")

    def _require_claim(self) -> None:
        if (claim := self._store.claim()) is None:
            self.take_over()
        elif claim.job != self._claim.job:
            raise UserError(
                f"a job in {claim.folder} has taken over the checkpoint folder {self._store.location}, so this one "
                "stops; give each run its own --checkpoint.folder"
            )

    def _mark(self, location: str, files: Iterable[str]) -> None:
        marker = seal(MARKER_FORMAT, 1, {"run_id": self._claim.run_id, "files": list(files)})
        write_text(storage.join(location, MARKER_NAME), marker)

    def _delete(self, entry: Entry) -> None:
        """Only the files that the run wrote, and in an order that a kill leaves recognisable."""
        if entry.kind is Kind.COMMITTED:
            self._mark(entry.location, entry.files)
        _remove(entry.location, [STATE_NAME, *entry.files, *_SCRATCH, MARKER_NAME])
        _remove_if_empty(entry.location)

    def _set_aside(self, name: str, why: str) -> None:
        log.warning(f"{why}; it is moved to {set_aside(self._store.location, name)}")


def set_aside(folder: str, name: str) -> str:
    """Returns where `name` went."""
    aside = storage.join(folder, ASIDE_NAME)
    taken = names_in(aside)
    free = next(one for number in itertools.count(1) if (one := f"{name}.{number}") not in taken)
    source, target = storage.join(folder, name), storage.join(aside, free)
    if not storage.is_remote(folder):
        make_parent(target)
        Path(source).rename(target)
        return target
    # File by file, because fsspec's recursive calls take brackets in a path for a pattern.
    root = posixpath.basename(source)
    inside = [path.rpartition(f"/{root}")[2] for path in storage.call("find", source)]
    for path in inside:
        make_parent(target + path)
        storage.call("cp_file", source + path, fsspec.core.strip_protocol(target + path))
    for path in sorted(inside, key=lambda path: path != f"/{STATE_NAME}"):
        with suppress(FileNotFoundError):
            storage.call("rm_file", source + path)
    _remove_if_empty(source)
    return target


def _remove(folder: str, names: list[str]) -> None:
    present = names_in(folder)
    for name in (name for name in names if name in present):
        with suppress(FileNotFoundError):
            storage.call("rm_file", storage.join(folder, name))


def _remove_if_empty(folder: str) -> bool:
    """A kill can fall between making a folder and marking it."""
    if (names := names_in(folder)) and names != [unmarked := f".{MARKER_NAME}.partial"]:
        return False
    if names:
        _remove(folder, [unmarked])
    if storage.has_folders(folder):
        with suppress(FileNotFoundError):
            storage.call("rmdir", folder)
    return True
