"""Whether a job may use a checkpoint folder, and as which run. Only `start_over` changes anything."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.io import storage
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.checkpoint.retention import Keeper
from pipeline.checkpoint.state import DamagedCheckpoint
from pipeline.checkpoint.store import CheckpointStore, Claim, Kind
from pipeline.config.sections import CheckpointConfig
from pipeline.runs.run_folder import METRICS_NAME, RunFolder

log = logging.getLogger("vidlang")


def claim_for(
    folder: RunFolder, store: CheckpointStore, total_steps: int, differs: Callable[[Checkpoint], bool]
) -> Claim:
    """What this job would claim the store as. `differs` tells whether it would change the run that saved a checkpoint.

    A new folder may continue another's checkpoints, as on a host whose disk was lost. It may not if that would
    disturb a run that is still there, or if there is nothing left to train.
    """
    claim, own_ids, here = store.claim(), folder.run_ids(), str(folder.path)
    saved = [entry.checkpoint for entry in reversed(store.survey()) if entry.checkpoint]
    ids = [claim.run_id] if claim else [checkpoint.run_id for checkpoint in saved]
    owner = next((one for one in ids if one in own_ids), ids[0] if ids else None)
    newest = next((checkpoint for checkpoint in saved if checkpoint.run_id == owner), None)

    if owner and not _is_inside(store, folder):
        other = RunFolder(Path(claim.folder)) if claim and claim.folder != here else None
        if other and owner not in other.run_ids():
            other = None
        disturbs = other and (other.is_locked() or newest is None or differs(newest))
        was_here = owner in own_ids or (claim and claim.folder == here and not own_ids)
        if disturbs or (newest and not was_here and (own_ids or newest.step >= total_steps)):
            whose = f"the run in {claim.folder}" if claim and claim.folder != here else f"another run ({owner})"
            raise UserError(
                f"the checkpoint folder {store.location} belongs to {whose}; give each run its own "
                "--checkpoint.folder, or continue that run with its own --out"
            )
    if owner and (newest or owner in own_ids):
        return Claim(owner, here, rollbacks=claim.rollbacks if claim else [])
    return Claim(own_ids[0] if own_ids else secrets.token_hex(6), here)


def require_nothing_lost(folder: RunFolder, store: CheckpointStore) -> None:
    """Refuse to begin at step 0 if the run has saved a checkpoint, wherever that may be now."""
    config = folder.read_config()
    if any(entry.kind in (Kind.COMMITTED, Kind.DAMAGED) for entry in store.survey()):
        return
    if config and (earlier := config["run"]["checkpoints"]) != store.location:
        moved_with_run = not config["checkpoint"]["folder"] and _is_inside(store, folder)
        if not moved_with_run and CheckpointStore(earlier).steps():
            raise UserError(f"this run keeps its checkpoints in {earlier}; add --checkpoint.folder {earlier}")
    if (step := folder.journal.latest("checkpoint")) is not None:
        evidence = step and f"saved a checkpoint at step {step}"
    else:  # Without a journal, all that tells is that every job makes the folder before its first step.
        has_trained = config and (metrics := folder.path / METRICS_NAME).is_file() and metrics.stat().st_size
        evidence = has_trained and not storage.exists(store.location) and "has trained before"
    if evidence:
        raise UserError(
            f"the run in {folder.path} {evidence}, and {store.location} has no checkpoint of it. Is that storage "
            "mounted? Bring the checkpoints back, or add --start_over to train again from step 0, which keeps the "
            "old files"
        )


def start_over(folder: RunFolder, store: CheckpointStore, claim: Claim) -> None:
    """Set a run aside that cannot continue. One that can is left, since a launcher repeats a command's flags."""
    with suppress(DamagedCheckpoint):
        if checkpoint := CheckpointStore(store.location, claim.run_id).newest_whole():
            log.info(f"--start_over has no effect, as the run can go on from step {checkpoint.step}")
            return
    storage.make_folder(store.location)
    keeper = Keeper(store, CheckpointConfig(), Claim(claim.run_id, claim.folder))
    keeper.take_over()
    keeper.go_on_from(0, "is damaged")
    folder.start_over()


def _is_inside(store: CheckpointStore, folder: RunFolder) -> bool:
    return store.location == str(folder.path / "checkpoints")
