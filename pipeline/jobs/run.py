"""What lasts from one stage of a job to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.checkpoint.retention import Keeper
from pipeline.checkpoint.store import CheckpointStore
from pipeline.checkpoint.writer import CheckpointWriter
from pipeline.config.schema import Recipe
from pipeline.distributed.cluster import Cluster
from pipeline.distributed.watchdog import Watchdog
from pipeline.jobs.extras import Extras
from pipeline.jobs.reporting import Reporter
from pipeline.runs.state import LoopState
from pipeline.tasks.evaluation import Evaluation
from pipeline.training.callbacks.divergence import Divergence
from pipeline.training.callbacks.skips import BadRecordLimit


@dataclass
class Run:
    recipe: Recipe
    folder: Path
    state: LoopState
    cluster: Cluster
    reporter: Reporter
    store: CheckpointStore
    keeper: Keeper
    """For rank 0 alone to use."""
    writer: CheckpointWriter
    watchdog: Watchdog
    validation: Evaluation | None
    identity: dict[str, Any]
    """What a checkpoint records, so that a later job can tell whether it continues the same run."""
    extras: Extras
    bad_records: BadRecordLimit
    scores: dict[str, float] = field(default_factory=dict)
    stopped: bool = False
    divergence: Divergence | None = None
