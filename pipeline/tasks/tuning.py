"""Setting a task up on some shards: checking that they have what it needs, and finding their classes."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from datamodules.core.errors import UserError
from datamodules.core.record import Record
from datamodules.evaluation_data import read_records
from datamodules.shards.shardset import ShardSet
from pipeline.config.parsing import parse_section
from pipeline.config.task import TRAINING_KEYS, FineTuning, TaskConfig
from pipeline.models.common.saved_model import SavedModel
from pipeline.tasks.common.base import Task
from pipeline.tasks.registry import find_task

_RECORDS_CHECKED = 2000


def new_tuning(config: TaskConfig, objectives: list[str], shards: ShardSet, workers: int) -> FineTuning:
    task = find_task(config.name)
    config = task.resolved(config, require_labels(config, shards, workers))
    records = _records(shards, range(len(shards)), workers) if task.has_classes else ()
    return FineTuning(config, objectives, task.find_classes(config, records))


def require_labels(config: TaskConfig, shards: ShardSet, workers: int) -> list[str]:
    """The kinds of the items that the task could use, found in a sample of the records."""
    task, kinds, has_speech = find_task(config.name), set[Any](), False
    with closing(_records(shards, shards.spread(_RECORDS_CHECKED), workers)) as records:
        for record in records:
            kinds |= {getattr(item, "kind", None) for item in task.items(record)}
            has_speech |= bool(record.subtitles)
            if kinds and not (config.kinds or config.subtitles or task.has_kinds):
                break
    named = sorted(filter(None, kinds))
    if not kinds:
        raise UserError(
            f"{config.name} needs {task.needs}, and {shards.location} has none; "
            "prepare it from annotations that have them (`vidlang check` counts what it holds)"
        )
    if missing := [kind for kind in config.kinds if kind not in kinds]:
        raise UserError(
            f"{shards.location} has no {task.needs} of the kind {missing[0]} "
            f"(it has: {', '.join(named) or 'no kinds'}); choose with --task.kinds [KIND]"
        )
    if config.subtitles and not has_speech:
        raise UserError(f"{shards.location} has no subtitles; prepare it with them, or use --task.subtitles false")
    return named


def settings_for(model: SavedModel, name: str, overrides: Mapping[str, Any]) -> tuple[TaskConfig, FineTuning | None]:
    """A task's settings for using a model, and what the model was fine-tuned with if that was for this task."""
    find_task(name)
    tuned = model.spec.task if model.spec.task and model.spec.task.config.name == name else None
    if fixed := [key for key in overrides if key in (TRAINING_KEYS if tuned else ["name"])]:
        raise UserError(f"task.{fixed[0]} was set when the model was fine-tuned; leave it out")
    settings: dict[str, Any] = asdict(tuned.config) if tuned else {"name": name}
    if "beams" in overrides:  # A model that captions by consensus would otherwise ignore them.
        settings["samples"] = None
    return parse_section(TaskConfig, settings | dict(overrides), "task"), tuned


def task_on(model: SavedModel, name: str, shards: ShardSet, overrides: Mapping[str, Any], workers: int) -> Task:
    """The task, ready to score the model on these shards: with its head, or zero-shot."""
    config, tuned = settings_for(model, name, overrides)
    find_task(name).downstream_for(model.spec.architecture, config)
    if tuned:
        require_labels(config, shards, workers)
    tuning = FineTuning(config, tuned.objectives, tuned.classes) if tuned else new_tuning(config, [], shards, workers)
    task = find_task(name)(model.spec, model.tokenizer, tuning)
    task.prepare()
    return task


def _records(shards: ShardSet, numbers: Sequence[int], workers: int) -> Generator[Record, None, None]:
    """Those that can be read; whoever needs the others names them. Only another program's tar can make this decode."""
    with closing(read_records(shards, lambda _, stored: [stored.record], numbers, workers)) as records:
        yield from (record for record in records if isinstance(record, Record))
