"""Scoring a model on a task, with the protocol and the baseline that make the scores mean something."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from datamodules.core.errors import UserError
from datamodules.core.files import json_text, make_writable_folder, publish
from datamodules.core.progress import with_progress
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.workers.loading import DEADLINE_SECONDS
from pipeline.config.parsing import parse_section
from pipeline.config.sections import TrainerConfig, WandbConfig
from pipeline.core.naming import RESULT_NAME, require_no_result
from pipeline.core.readiness import warning_if_untrained
from pipeline.distributed.cluster import Cluster
from pipeline.hub.exporting import Location, find_model
from pipeline.models.common.base import Network
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import open_reader, reading_any, source_of, with_backbone
from pipeline.tasks.common.base import Task
from pipeline.tasks.common.ranking import Watch
from pipeline.tasks.common.sweep import BATCH_SIZE, Sweep
from pipeline.tasks.probe import examples_per_second
from pipeline.tasks.tuning import task_on
from pipeline.tracking import Tracker

FORMAT_VERSION = 1
PREDICTIONS_NAME = "predictions.jsonl"
_DECIMALS = 4
"""Beyond these, a score can differ with the order in which a device adds."""


@dataclass(frozen=True)
class Result:
    """What `evaluate` returns. docs/tasks.md describes each field."""

    scores: dict[str, float]
    chance: dict[str, float]
    queries: int
    clips: int
    unreadable: list[Problem]
    task: str
    baseline: str
    """What scores `chance`."""
    protocol: dict[str, Any] = field(compare=False)
    predictions: list[dict[str, Any]] = field(compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(replace(self, predictions=[]))
        del fields["predictions"]
        return fields.pop("scores") | fields | {"format": "vidlang-result", "version": FORMAT_VERSION}


@dataclass(frozen=True)
class Evaluation:
    task: Task
    shards: ShardSet
    reader: Any
    workers: int = 0
    batch_size: int = BATCH_SIZE
    deadline: float = DEADLINE_SECONDS
    quick: bool = False

    def run(self, network: Network, cluster: Cluster, watch: Watch = iter) -> Result:
        """Every rank must call this, with an unsharded network in evaluation mode. All get the same result."""
        task, viewer = self.task, self.task.viewer(self.reader)
        sweep = Sweep(
            task, self.shards, viewer, cluster, self.workers, self.batch_size, self.deadline, self.quick, watch
        )
        outcome = task.evaluate(network, sweep)
        scores, chance = (
            {k: round(v, _DECIMALS) for k, v in some.items()} for some in (outcome.scores, outcome.chance)
        )
        unreadable = [sweep.unreadable[key] for key in sorted(sweep.unreadable)]
        protocol = self._protocol(viewer.rate) | outcome.protocol
        counts = outcome.queries, sweep.clips, unreadable
        return Result(scores, chance, *counts, task.config.name, outcome.baseline, protocol, outcome.predictions)

    def _protocol(self, rate: float) -> dict[str, Any]:
        task, shards, spec = self.task, self.shards, self.task.spec
        return {
            "architecture": spec.architecture,
            "fine_tuned_for": spec.task and spec.task.config.name,
            "shards": shards.location,
            "split": shards.split,
            "records": len(shards),
            "fingerprint": shards.fingerprint,
            "inputs": [source_of(self.reader), *["subtitles"] * task.config.subtitles],
            "extractor": str(spec.extractor),
            "rows_per_second": rate,
            "max_frames": spec.video.max_frames,
            "long_clips": spec.video.long_clips,
            "max_tokens": spec.data.max_tokens,
            **{key: getattr(task.config, key) for key in ("kinds", *task.keys)},
        }


def evaluate(
    task: str,
    model: Location,
    shards: Location,
    settings: Mapping[str, Any] | None = None,
    *,
    best: bool = False,
    device: str = "auto",
    workers: int = 1,
    batch_size: int = BATCH_SIZE,
    allow_other_extractor: bool = False,
    out: Location | None = None,
    wandb: Mapping[str, Any] | None = None,
    video_weights: Location | None = None,
    speed: bool = False,
) -> Result:
    """Score a run, a checkpoint or an export on every example of `shards`. `settings` are keys of the `task` section.

    The folder `out` gets the result, the predictions and a W&B run, set by the keys in `wandb`.
    `video_weights` is as for `load`. `speed` also times the model. Under torchrun, every rank makes this same call.
    """
    cluster = Cluster.join(device, TrainerConfig.timeout_seconds, always_group=False)
    tracking = parse_section(WandbConfig, wandb, "wandb")

    def set_up() -> tuple[Evaluation, Network, SavedModel, str]:
        if batch_size < 1:
            raise UserError(f"the batch size is {batch_size}; it must be at least 1")
        if out is not None and cluster.rank == 0:
            require_no_result(Path(out))
            make_writable_folder(Path(out))
        shard_set, found = ShardSet(shards), find_model(model, best=best)
        saved = reading_any(with_backbone(found.model(), video_weights), shard_set, allow_other_extractor)
        shard_set.require_whole()
        ready = task_on(saved, task, shard_set, settings or {}, workers)
        reader = open_reader(saved.spec, shard_set, ready.config.modality)
        evaluation = Evaluation(ready, shard_set, reader, workers, batch_size)
        return evaluation, warning_if_untrained(saved.build()).to(cluster.device), saved, found.location

    evaluation, network, saved, checkpoint = cluster.on_every_rank(set_up)
    result = evaluation.run(network, cluster, iter if cluster.rank else _shown)
    timed = {"examples_per_second": examples_per_second(saved, network, evaluation.shards)} if speed else {}
    facts = {"checkpoint": checkpoint, **result.protocol, "parameters": saved.parameters}
    result = replace(result, protocol=facts | timed)
    if out is not None:
        cluster.on_first_rank(lambda: _save(result, Path(out), tracking))
    elif not result.scores:
        raise UserError(
            f"{os.fspath(shards)} withholds every answer, so there is no score; save predictions with --out"
        )
    return result


def evaluate_retrieval(model: Location, shards: Location, **options: Any) -> Result:
    """`evaluate` for the task `retrieval`."""
    return evaluate("retrieval", model, shards, **options)


def _shown(items: Iterable[Any]) -> Iterable[Any]:
    return with_progress(items, "Scoring", None, transient=True)


def _save(result: Result, folder: Path, wandb: WandbConfig) -> None:
    publish(folder / PREDICTIONS_NAME, "".join(json_text(row) + "\n" for row in result.predictions))
    publish(folder / RESULT_NAME, json_text(result.to_dict(), indent=1))
    tracker = Tracker(wandb)
    tracker.open(folder, os.urandom(6).hex(), result.protocol, continuing=False)
    for prefix, values in (("test", result.scores), ("chance", result.chance)):
        tracker.log(0, {f"{prefix}/{name}": value for name, value in values.items()})
    tracker.log_examples(0, "test/examples", result.predictions)
    tracker.close(failed=False)
