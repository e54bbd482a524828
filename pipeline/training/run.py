"""What lasts from one stage of a job to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pipeline.config.recipe import Recipe
from pipeline.saved_model import ModelSpec
from pipeline.tasks.evaluation import Evaluation
from pipeline.tokenizer import TextTokenizer
from pipeline.training.checkpoint_store import CheckpointStore
from pipeline.training.checkpoint_writer import CheckpointWriter
from pipeline.training.cluster import Cluster
from pipeline.training.divergence import Divergence
from pipeline.training.reporting import Reporter
from pipeline.training.retention import Keeper
from pipeline.training.skips import RecentSkips
from pipeline.training.state import LoopState
from pipeline.training.watchdog import Watchdog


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
