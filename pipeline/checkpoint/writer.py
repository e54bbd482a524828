"""Saving in the background: a snapshot at a step boundary, then a thread that writes, commits and prunes."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from torch import Tensor

from datamodules.core.errors import AccessDenied, StorageError, StorageOutage, VidlangError
from datamodules.io import outages, storage
from pipeline.checkpoint.checkpoint import checksum
from pipeline.checkpoint.format import write_tensors
from pipeline.checkpoint.retention import Keeper
from pipeline.checkpoint.state import METADATA_NAME, TOKENIZER_NAME, tensor_file
from pipeline.checkpoint.store import CheckpointStore, write_text
from pipeline.distributed.cluster import Cluster
from pipeline.runs.state import LoopState, TrainingError

log = logging.getLogger("vidlang")

T = TypeVar("T")

_WAIT_FOR_A_STORE_SECONDS, _WAIT_FOR_A_DISK_SECONDS = 5.0, 60.0
"""For how long a save that is still under way holds training back, when the next is due."""


class Listener(Protocol):
    """Called on rank 0, from the saving thread."""

    def saved(self, location: str, state: LoopState) -> None: ...

    def save_is_waiting(self, step: int, why: str) -> None: ...


class _PassingFailure(StorageError):
    """Worth another try."""


class CheckpointWriter:
    """Every rank has one and makes the same calls. At most one save is under way."""

    def __init__(
        self, store: CheckpointStore, keeper: Keeper, cluster: Cluster, listener: Listener, background: bool = True
    ) -> None:
        self._store, self._keeper, self._listener, self._background = store, keeper, listener, background
        self._cluster = replace(cluster, group=cluster.saving_group)
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: futures.Future[None] | None = None
        self._step, self._is_late = 0, False

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def is_held_up(self) -> bool:
        """Whether the last save is still under way after a short wait, which is granted to each save once."""
        if self._pending is None:
            return False
        seconds = _WAIT_FOR_A_STORE_SECONDS if storage.is_remote(self._store.location) else _WAIT_FOR_A_DISK_SECONDS
        if futures.wait([self._pending], 0 if self._is_late else seconds).done:
            return False
        self._note_late("it has not ended, and the next is due")
        return True

    def save(
        self, step: int, snapshot: Callable[[], dict[str, Tensor]], fields: dict[str, Any], tokenizer: str
    ) -> None:
        self.wait()  # Before the snapshot, so that two are never in memory.
        self._step, self._is_late = step, False
        self._pending = self._thread.submit(self._save, snapshot(), fields, tokenizer)
        if not self._background:
            self.wait()

    def wait(self) -> None:
        """Return once the last save is committed, or raise why it is not."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _save(self, tensors: dict[str, Tensor], fields: dict[str, Any], tokenizer: str) -> None:
        cluster, step, state = self._cluster, self._step, LoopState(**fields["loop"])
        what = f"save the checkpoint of step {step} in {self._store.location}"
        try:
            # The last checkpoint has proved good since it was saved, so the one before it can make room.
            cluster.on_first_rank(lambda: self._prune(state))
            patience = outages.Patience(what)
            while failure := self._attempt(tensors, fields, tokenizer):
                self._note_late(failure)
                time.sleep(cluster.on_first_rank(lambda: patience.next_pause(failure)))
        except StorageOutage:
            raise
        except (StorageError, AccessDenied) as error:
            if cluster.rank == 0:
                with suppress(OSError, VidlangError):
                    self._keeper.abandon_save(step)
            raise TrainingError(
                f"could not {what}: {error}. Earlier checkpoints are unharmed; once that is mended, the same command "
                "continues from the newest"
            ) from error
        finally:
            tensors.clear()
        if cluster.rank == 0:
            self._listener.saved(self._store.location_of(step), state)
        cluster.on_first_rank(lambda: self._prune(state))

    def _attempt(self, tensors: dict[str, Tensor], fields: dict[str, Any], tokenizer: str) -> str | None:
        """Why it failed, alike on every rank, if it is worth another try."""
        cluster, step = self._cluster, self._step
        location = self._store.location_of(step)

        def own_checksums() -> dict[str, int]:
            names = [tensor_file(cluster.rank)] if tensors else []
            if cluster.rank == 0:
                write_text(storage.join(location, TOKENIZER_NAME), tokenizer)
                names += [METADATA_NAME, TOKENIZER_NAME]
            return {name: checksum(storage.join(location, name)) for name in names}

        def commit() -> None:
            self._store.commit(step, fields | {"checksums": checksums})
            self._keeper.end_save(step)

        try:
            cluster.on_first_rank(_reporting(lambda: self._keeper.begin_save(step, cluster.world_size)))
            write_tensors(location, tensors, cluster.group if cluster.world_size > 1 else None)
            parts = cluster.gather(cluster.on_every_rank(_reporting(own_checksums)))
            checksums = {name: value for part in parts for name, value in part.items()}
            cluster.on_first_rank(_reporting(commit))
        except (OSError, _PassingFailure) as error:
            return str(error)
        return None

    def _prune(self, state: LoopState) -> None:
        try:
            self._keeper.prune(state)
        except StorageOutage:
            raise
        except (OSError, StorageError, AccessDenied) as error:
            log.warning(f"could not remove old checkpoints: {error}")

    def _note_late(self, why: str) -> None:
        if not self._is_late and self._cluster.rank == 0:
            self._listener.save_is_waiting(self._step, why)
        self._is_late = True


def _reporting(function: Callable[[], T]) -> Callable[[], T]:
    """`function`, failing with the kind of error that reaches the other ranks."""

    def run() -> T:
        try:
            return function()
        except VidlangError:
            raise
        except Exception as error:  # Each fsspec backend raises its own client's errors.
            raise (_PassingFailure if outages.may_pass(error) else StorageError)(str(error)) from error

    return run
