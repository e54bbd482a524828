"""Saving in the background: a snapshot at a step boundary, then a thread that writes, commits and prunes."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from datamodules.errors import StorageError
from datamodules.shards import storage
from pipeline.config.sections import CheckpointConfig
from pipeline.training.checkpoint_format import METADATA_NAME, write_tensors
from pipeline.training.checkpoint_store import TOKENIZER_NAME, CheckpointStore, checksum, write_text
from pipeline.training.cluster import Cluster
from pipeline.training.state import TrainingError

log = logging.getLogger("vidlang")


class CheckpointWriter:
    """Every rank has one and makes the same calls. At most one save is under way."""

    def __init__(
        self, store: CheckpointStore, config: CheckpointConfig, cluster: Cluster, on_commit: Callable[[str, int], None]
    ) -> None:
        self._store, self._config, self._on_commit = store, config, on_commit
        self._cluster = replace(cluster, group=cluster.saving_group)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def save(
        self, step: int, snapshot: Callable[[], dict[str, Tensor]], fields: dict[str, Any], tokenizer: str
    ) -> None:
        self.wait()  # Before the snapshot, so that two are never in memory.
        self._pending = self._thread.submit(self._write, step, snapshot(), fields, tokenizer)
        if not self._config.background:
            self.wait()

    def wait(self) -> None:
        """Return once the last save is committed, or raise why it is not."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, step: int, tensors: dict[str, Tensor], fields: dict[str, Any], tokenizer: str) -> None:
        cluster, store = self._cluster, self._store
        location = store.location_of(step)

        def own_checksums() -> dict[str, int]:
            names = [f"__{cluster.rank}_0.distcp"] if tensors else []
            if cluster.rank == 0:
                write_text(storage.join(location, TOKENIZER_NAME), tokenizer)
                names += [METADATA_NAME, TOKENIZER_NAME]
            return {name: checksum(storage.join(location, name)) for name in names}

        try:
            cluster.on_first_rank(_reporting(lambda: store.remove(step)))
            write_tensors(location, tensors, cluster.group if cluster.world_size > 1 else None)
            parts = cluster.gather(cluster.on_every_rank(_reporting(own_checksums)))
            checksums = {name: value for part in parts for name, value in part.items()}
            cluster.on_first_rank(_reporting(lambda: store.commit(step, fields | {"checksums": checksums})))
        except (OSError, StorageError) as error:
            if cluster.rank == 0:
                with suppress(OSError):
                    store.remove(step)
            raise TrainingError(
                f"could not save the checkpoint of step {step} in {store.location}: {error}. Earlier checkpoints "
                "are unharmed; once there is room, the same command continues from the newest"
            ) from error
        finally:
            tensors.clear()
        if cluster.rank == 0:
            self._on_commit(location, step)
            try:
                store.prune(self._config)
            except (OSError, StorageError) as error:
                log.warning(f"could not remove old checkpoints: {error}")
        cluster.gather(None)


def _reporting(function: Callable[[], Any]) -> Callable[[], Any]:
    """`function`, failing with the kind of error that reaches the other ranks."""

    def run() -> Any:
        try:
            return function()
        except Exception as error:  # Each fsspec backend raises its own client's errors.
            raise StorageError(str(error)) from error

    return run
