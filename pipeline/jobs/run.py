"""What lasts from one stage of a job to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pipeline.checkpoint.retention import Keeper
from pipeline.checkpoint.store import CheckpointStore
from pipeline.checkpoint.writer import CheckpointWriter
from pipeline.config.schema import Recipe
from pipeline.distributed.cluster import Cluster
from pipeline.distributed.watchdog import Watchdog
from pipeline.jobs.reporting import Reporter
from pipeline.models.common.saved_model import ModelSpec
from pipeline.runs.state import LoopState
from pipeline.tasks.evaluation import Evaluation
from pipeline.tokenizer import TextTokenizer
from pipeline.training.callbacks.divergence import Divergence
from pipeline.training.callbacks.skips import RecentSkips


@dataclass
class Run:
    recipe: Recipe
    spec: ModelSpec
    tokenizer: TextTokenizer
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
    scores: dict[str, float] = field(default_factory=dict)
    stopped: bool = False
    divergence: Divergence | None = None
    recent_skips: RecentSkips = field(default_factory=RecentSkips)
