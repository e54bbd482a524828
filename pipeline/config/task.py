"""The `task` section of a fine-tuning recipe. docs/tasks.md describes each key."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, field
from typing import Any, Literal

from datamodules.core.errors import UserError
from pipeline.config.parsing import parse_section
from pipeline.config.sections import require_at_least

TRAINING_KEYS = ("name", "frozen", "modality", "margin", "answers", "decoder_layers")
"""What a fine-tuned model was built by, which an evaluation therefore cannot change."""
TASKS = {
    "retrieval": "search.retrieval:Retrieval",
    "classification": "labels.classification:Classification",
    "segmentation": "labels.segmentation:Segmentation",
    "localisation": "labels.localisation:Localisation",
    "qa": "language.qa:QuestionAnswering",
    "captioning": "language.captioning:Captioning",
    "moments": "search.moments:Moments",
    "anticipation": "labels.anticipation:Anticipation",
    "regression": "labels.regression:Regression",
    "image_retrieval": "search.image_retrieval:ImageRetrieval",
    "recommendation": "search.recommendation:Recommendation",
}
"""Where each lies under `pipeline.tasks`. Recipes and stored files hold only the names."""


def require_task(name: str) -> None:
    if name not in TASKS:
        raise UserError(f"the task {name!r} is unknown; use one of {', '.join(TASKS)}")


def task_class(name: str) -> Any:
    require_task(name)
    return pkgutil.resolve_name(f"pipeline.tasks.{TASKS[name]}")


@dataclass(frozen=True)
class TaskConfig:
    name: str
    kinds: list[str] = field(default_factory=list)
    """Which of the records' labels, scores, questions or captions to use."""
    subtitles: bool = False
    frozen: bool = False
    modality: Literal["video", "audio"] = "video"

    method: Literal["auto", "embeddings", "pairs", "rerank"] = "auto"
    top_k: int = 32
    margin: float | None = None
    """A number trains retrieval by a hinge in place of a softmax."""
    pictures: str | None = None
    """The shards that hold the queries of image retrieval."""

    multi_label: bool = False
    label_smoothing: float = 0.0
    clip_seconds: float | None = None
    test_clips: int = 1
    prompt: str = "{}"
    observed_seconds: float = 10.0
    gap_seconds: float = 1.0

    answers: int = 1500
    decoder_layers: int = 2
    beams: int = 5
    length_penalty: float = 1.0

    teacher: str | None = None
    """The model whose rankings the objective `distil` teaches."""
    pair_weight: float | None = None
    """Re-ranking adds this much of a pair's logit to that of the embeddings."""
    samples: int | None = None
    """A number captions by the consensus of that many samples, in place of beam search."""
    sampling_temperature: float = 0.6
    tower_weight: float = 0
    """The consensus adds this much of a caption's cosine with its clip, by the backbone's own two towers."""

    def __post_init__(self) -> None:
        require_at_least(self, "task.", top_k=1, margin=0, label_smoothing=0, clip_seconds=0.01, test_clips=1)
        require_at_least(self, "task.", observed_seconds=0.01, gap_seconds=0, answers=1, decoder_layers=1)
        require_at_least(self, "task.", beams=1, length_penalty=0, pair_weight=0)
        require_at_least(self, "task.", samples=1, sampling_temperature=0.01, tower_weight=0)
        if self.label_smoothing >= 1:
            raise UserError(f"task.label_smoothing is {self.label_smoothing}; it must be below 1")
        if "{}" not in self.prompt:
            raise UserError(f"task.prompt is {self.prompt!r}; put {{}} where the class's name goes")
        if self.test_clips > 1 and self.clip_seconds is None:
            raise UserError("task.test_clips needs the length of each clip; add --task.clip_seconds")


@dataclass(frozen=True)
class FineTuning:
    """What a model was fine-tuned for. With its architecture, this decides its head."""

    config: TaskConfig
    objectives: list[str]
    classes: dict[str, list[str]]
    """For each kind of label, or for open questions, what the head's outputs stand for."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> FineTuning:
        return cls(parse_section(TaskConfig, fields["config"], "task"), fields["objectives"], fields["classes"])
