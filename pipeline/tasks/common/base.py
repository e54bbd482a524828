"""What every task has: examples cut from records, a head with its losses, and predictions with their scores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.batches.clip_readers import Span
from datamodules.core.errors import BadSample, UserError
from datamodules.core.record import Item, Record
from datamodules.shards.stored import StoredRecord
from datamodules.workers.loading import to_device
from pipeline.config.task import FineTuning, TaskConfig
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import Downstream, Inputs, Seen
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.saved_model import ModelSpec
from pipeline.objectives.targets import group_means as group_means
from pipeline.tasks.common.examples import Case, Example, in_batches
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer
from pipeline.tokenizer import TextTokenizer


@dataclass(frozen=True)
class TaskBatch:
    inputs: Inputs
    targets: Any
    groups: int


@dataclass(frozen=True)
class Outcome:
    scores: dict[str, float]
    chance: dict[str, float]
    baseline: str
    """What scores `chance`."""
    queries: int
    """The examples scored."""
    predictions: list[dict[str, Any]]
    protocol: dict[str, Any] = field(default_factory=dict)


class Task(ABC):
    objectives: ClassVar[tuple[str, ...]]
    needs: ClassVar[str]
    """What a record must hold, for messages."""
    headline: ClassVar[tuple[str, ...]]
    """The scores whose sum decides which checkpoint is best."""
    keys: ClassVar[tuple[str, ...]] = ()
    """The keys of the `task` section that change its scores, besides `kinds` and `subtitles`."""
    contrastive: ClassVar[tuple[str, ...]] = ()
    has_classes: ClassVar[bool] = False
    has_kinds: ClassVar[bool] = False
    """Whether it must be told which kind of item to use, if the shards have several."""
    several_kinds: ClassVar[bool] = False
    hears: ClassVar[bool] = False
    """Whether it can read a record's sound in place of its video."""

    def __init__(self, spec: ModelSpec, text: TextTokenizer | None, tuning: FineTuning) -> None:
        """`tuning` has no objectives if the model was not fine-tuned for this task."""
        self.spec, self.config, self.classes, self.trained = spec, tuning.config, tuning.classes, tuning.objectives
        self.downstream = self.downstream_for(spec.architecture, tuning.config)(
            spec.model, spec.data, text, tuning.config.subtitles
        )

    @classmethod
    def downstream_for(cls, architecture: str, config: TaskConfig) -> type[Downstream]:
        """Raises UserError if the architecture cannot do the task with these settings."""
        module = find_architecture(architecture)
        if config.modality == "audio":
            if not (cls.hears and module.sound_downstream_class):
                raise UserError("task.modality audio is for classification with a model that hears, such as vatt")
            downstream = module.sound_downstream_class
        else:
            downstream = module.downstream()
        if config.subtitles and not downstream.reads_subtitles:
            raise UserError(f"{architecture} never reads text beside a video; use --task.subtitles false")
        return downstream

    @classmethod
    @abstractmethod
    def items(cls, record: Record) -> Sequence[Item]:
        """Those of the record's that this task could use, of any kind."""

    @classmethod
    def resolved(cls, config: TaskConfig, kinds: Sequence[str]) -> TaskConfig:
        """With what the recipe leaves open filled in, given the kinds that the shards' items have."""
        if not cls.has_kinds:
            return config
        if not config.kinds and len(kinds) > 1:
            raise UserError(
                f"the shards have {cls.needs} of the kinds {', '.join(kinds)}; add --task.kinds [{kinds[0]}]"
            )
        if len(config.kinds) > 1 and not cls.several_kinds:
            raise UserError(f"{config.name} takes one kind of {cls.needs}, and task.kinds has {len(config.kinds)}")
        return replace(config, kinds=config.kinds or list(kinds))

    @classmethod
    def find_classes(cls, config: TaskConfig, records: Iterable[Record]) -> dict[str, list[str]]:
        return {}

    @abstractmethod
    def examples(self, record: Record, viewer: Viewer) -> list[Example]: ...

    @abstractmethod
    def new_head(self, network: Network) -> dict[str, nn.Module]:
        """The modules that fine-tuning adds, with their first weights."""

    @abstractmethod
    def parts(self, network: Network, objectives: Collection[str]) -> list[nn.Module]:
        """The pre-trained modules that get a gradient."""

    @abstractmethod
    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch: ...

    @abstractmethod
    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses: ...

    @abstractmethod
    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        """Every rank must call it, and all get the same outcome."""

    def prepare(self) -> None:  # noqa: B027
        """Called before any record is read. Raises UserError if the model cannot be scored like this."""

    def prepare_training(self) -> None:
        """Called before the loader's workers start."""
        self.prepare()

    def merit(self, scores: dict[str, float]) -> float:
        return sum(value for name, value in scores.items() if name.endswith(self.headline))

    def chosen(self, record: Record) -> list[Any]:
        kinds = self.config.kinds
        return [item for item in self.items(record) if not kinds or getattr(item, "kind", None) in kinds]

    def sample_view(self, example: Example, rng: np.random.Generator) -> Example:
        """For training: with one of its views."""
        return (
            example._replace(views=[example.views[int(rng.integers(len(example.views)))]]) if example.views else example
        )

    def clips_within(self, span: Span, places: Sequence[float]) -> list[Span]:
        """Of `task.clip_seconds` each. Place 0 puts one at the span's start, and 1 at its end."""
        (start, end), seconds = span, self.config.clip_seconds
        if seconds is None or seconds >= end - start:
            return [span]
        return [
            (start + place * (end - start - seconds), end - (1 - place) * (end - start - seconds)) for place in places
        ]

    def see(
        self, stored: StoredRecord, viewer: Viewer, examples: Sequence[Example], rng: np.random.Generator | None
    ) -> list[list[Seen]]:
        """Each example's views. A span that several share is read once."""
        views = [example.views or [example.span] for example in examples]
        spans = list(dict.fromkeys(span for some in views for span in some))
        seen = dict(zip(spans, viewer.see(stored, spans, rng), strict=True))
        return [[seen[span] for span in some] for some in views]

    def viewer(self, reader: Any) -> Viewer:
        return Viewer(reader, self.spec.video, self.config.subtitles)

    def needing_head(self, why: str = "") -> UserError:
        name = self.config.name
        return UserError(
            f"this model has no head for {name}{why}; give it one with "
            f"`vidlang train finetune/{name} --init MODEL --shards SHARDS --out RUN`"
        )

    def on_device(self, network: Network, cases: Sequence[Case]) -> TaskBatch:
        return to_device(self.collate(cases, 1), network.device)

    def on_clips(
        self, network: Network, seen: Sequence[Seen], function: Callable[[Network, Inputs], Tensor], at_once: int
    ) -> Tensor:
        """fp32 on the CPU: what `function` gives for these clips alone, a few at a time."""
        parts = (to_device(self.downstream.clips(some), network.device) for some in in_batches(seen, at_once))
        return torch.cat([function(network, inputs).float().cpu() for inputs in parts])


@dataclass(frozen=True)
class TaskCollator:
    """The BatchCollator of every task: one example from each record."""

    task: Task
    viewer: Viewer

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Case:
        examples = [one for one in self.task.examples(stored.record, self.viewer) if one.target is not None]
        if not examples:
            raise BadSample(f"it has no {self.task.needs}")
        example = self.task.sample_view(examples[rng.integers(len(examples))], rng)
        return Case(stored.key, example, self.task.see(stored, self.viewer, [example], rng)[0])

    def collate(self, groups: list[list[Case]]) -> TaskBatch:
        return self.task.collate([case for group in groups for case in group], len(groups))

    def previewed(self, case: Case) -> dict[str, Any]:
        seen, example = case.seen[0], case.example
        return {"video": seen.video, "speech": list(seen.speech), "given": example.given, "target": example.target}
