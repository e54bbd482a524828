"""The sections of a recipe that every architecture shares. docs/recipes.md describes each key."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.renaming import alias_of
from datamodules.media import DECODERS, DEFAULT_DECODER, Encoding
from datamodules.workers.parallel import DEADLINE_SECONDS, RECORDS_IN_FLIGHT

FORMER_STAGE_KEYS = {"groups_per_pass": "groups_per_micro_batch"}
"""Released spellings, which recipes, overrides and stored runs may still use."""


def require_at_least(section: object, prefix: str, **floors: float) -> None:
    for key, floor in floors.items():
        value = getattr(section, key)
        if value is not None and not (math.isfinite(value) and value >= floor):
            raise UserError(f"{prefix}{key} is {value}; it must be at least {floor}")


def require_at_most(key: str, value: int, limit_key: str, limit: int) -> None:
    if value > limit:
        remedy = "lower the sum" if "+" in key else f"use --{key} {limit}"
        raise UserError(f"{key} is {value}, more than the {limit} allowed by {limit_key}; raise that, or {remedy}")


def require_shares(section: object, prefix: str) -> None:
    """For every key that ends in `_rate`, apart from a `sample_rate`."""
    for key, value in vars(section).items():
        if key.endswith("_rate") and key != "sample_rate" and not 0 <= value <= 1:
            raise UserError(f"{prefix}{key} is {value}; it is a share and must lie between 0 and 1")


@dataclass(frozen=True)
class VideoConfig:
    features: str = "auto"
    """A stored stream's name; "auto" for whichever the shards have; "none" to run the backbone even so."""
    feature_width: int | None = None
    backbone: str = "tiny"
    weights: str | None = None
    train_backbone: bool = False
    rate: float = 1.0
    size: int = 224
    window: int = 1
    max_frames: int = 64
    long_clips: Literal["first", "spread"] = "first"
    random_crop: bool = False
    decoder: str = DEFAULT_DECODER
    allow_other_extractor: bool = False

    def __post_init__(self) -> None:
        require_at_least(self, "video.", rate=0.001, size=1, window=1, max_frames=1)
        if self.decoder not in DECODERS:
            raise UserError(f"video.decoder is {self.decoder!r}; use one of {', '.join(DECODERS)}")

    def encoding(self) -> Encoding:
        """Stored video that serves this input: a margin to crop from, and every sampled frame distinct."""
        sampled = self.rate * self.window
        # Samples fall in the middle of their intervals, which twice the rate hits exactly. That is cheap when low.
        return Encoding(short_side=max(64, 2 * round(self.size * 4 / 7)), fps=sampled if sampled >= 8 else 2 * sampled)


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "bertadam"] = "adamw"
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-6
    weight_decay: float = 0.01
    max_gradient_norm: float = 1.0
    """Zero turns clipping off."""
    average_decay: float = 0.0
    """Above zero, the optimiser also keeps a moving average of the weights, which is then the run's model."""

    def __post_init__(self) -> None:
        require_at_least(self, "optimizer.", eps=1e-30, weight_decay=0, max_gradient_norm=0)
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1 and 0 <= self.average_decay < 1):
            raise UserError("optimizer.beta1, beta2 and average_decay must be at least 0 and below 1")


@dataclass(frozen=True)
class Stage:
    """A part of the run with its own objectives, batch, optimiser state and schedule."""

    steps: int
    global_batch_size: int
    group_size: int
    learning_rate: float
    objectives: dict[str, float]
    """Weights. Zero turns an objective off."""
    groups_per_micro_batch: int | None = None
    """None is as many as fit on a GPU, and 1 on a CPU."""
    global_negatives: list[str] = field(default_factory=list)
    """Contrastive objectives whose negatives are the whole step's records instead of one group's."""
    learning_rate_scales: dict[str, float] = field(default_factory=dict)
    """Multipliers for top-level parts of the network."""
    warmup: float = 0.1
    decay: Literal["linear", "cosine", "none"] = "linear"
    decay_to: float = 0.0
    """The share of the peak rate at which the decay ends."""
    tasks: dict[str, float] = field(default_factory=dict)
    """Each step trains one of these, sampled by their shares. A task is objectives joined by `+`, and an objective that
    is in none trains in every step."""
    data: dict[str, Any] = field(default_factory=dict)
    """Keys of the `data` section that differ in this stage."""
    layer_decay: float = 1.0
    """Each transformer layer learns at this share of the rate of the layer above it."""
    groups_per_pass = alias_of("groups_per_micro_batch")

    def __post_init__(self) -> None:
        require_at_least(self, "a stage's ", steps=0, learning_rate=0, warmup=0, decay_to=0)
        if not 0 < self.layer_decay <= 1:
            raise UserError(f"a stage's layer_decay is {self.layer_decay}; give a share above 0 and at most 1")
        if self.warmup > 1:
            raise UserError(f"a stage's warmup is {self.warmup}; give it as a share of the stage's steps, up to 1")

    @property
    def weights(self) -> dict[str, float]:
        """Of the objectives that any step trains."""
        sampled = {name for names in self._tasks() for name in names}
        return {name: w for name, w in self.objectives.items() if w and (name in sampled or name not in self.in_tasks)}

    @property
    def in_tasks(self) -> set[str]:
        return {name.strip() for task in self.tasks for name in task.split("+")}

    def weights_at(self, seed: int, step: int) -> dict[str, float]:
        """Of the objectives that the run's step after `step` trains, alike on every rank and in every micro-batch."""
        if not (tasks := self._tasks()):
            return self.weights
        shares = np.array(list(tasks.values()))
        # The last key sets this stream apart from those of the records, which are keyed by (seed, position).
        sampled = list(tasks)[np.random.default_rng([seed, step, 0, 1]).choice(len(tasks), p=shares / shares.sum())]
        return self._weights_in(sampled)

    @property
    def each_task(self) -> list[dict[str, float]]:
        """All that `weights_at` can give."""
        return [self._weights_in(task) for task in self._tasks()] or [self.weights]

    def _weights_in(self, task: tuple[str, ...]) -> dict[str, float]:
        return {name: weight for name, weight in self.weights.items() if name in task or name not in self.in_tasks}

    def _tasks(self) -> dict[tuple[str, ...], float]:
        """Sorted, so that the draw does not depend on the order of a file's keys."""
        named = {tuple(name.strip() for name in task.split("+")): share for task, share in sorted(self.tasks.items())}
        return {names: share for names, share in named.items() if share and any(map(self.objectives.get, names))}


@dataclass(frozen=True)
class TrainerConfig:
    seed: int = 0
    steps: int | None = None
    """The length of the whole run, which the stages share in proportion. None is the sum of their own."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    strategy: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    zero_stage: int = 2
    offload: bool = False
    shard_size: int | None = None
    """FSDP shards over this many neighbouring ranks and replicates across the rest. None is all ranks."""
    activation_checkpointing: bool = False
    compile: bool | None = None
    """None leaves it to the device, as it does for `cuda_graphs`."""
    cuda_graphs: bool | None = None
    profile_step: int | None = None
    deterministic: bool = False
    workers: int = 2
    log_every: int = 10
    validate_every: int = 1000
    max_bad_steps: int = 25
    max_skip_rate: float = 0.2
    decode_deadline: float = DEADLINE_SECONDS
    records_in_flight: int = RECORDS_IN_FLIGHT
    timeout_seconds: float = 1800
    outage_seconds: float | None = None
    """None is what VIDLANG_OUTAGE_SECONDS says, or 15 minutes."""
    spike_factor: float | None = 3.0
    max_rollbacks: int = 3
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    """Lightning callbacks, each with a `class_path` and `init_args`."""
    logger: list[dict[str, Any]] = field(default_factory=list)
    """Lightning loggers, likewise. They get what `metrics.jsonl` and W&B get."""

    def __post_init__(self) -> None:
        floors = {"seed": 0, "steps": 1, "shard_size": 1, "workers": 0, "log_every": 1, "validate_every": 1}
        require_at_least(self, "trainer.", **floors, max_bad_steps=1, timeout_seconds=1)
        require_at_least(self, "trainer.", decode_deadline=0.1, records_in_flight=0, profile_step=1)
        require_at_least(self, "trainer.", outage_seconds=0, spike_factor=1.01, max_rollbacks=0)
        require_shares(self, "trainer.")
        if self.zero_stage not in (1, 2, 3):
            raise UserError(f"trainer.zero_stage is {self.zero_stage}; use 1, 2 or 3")
        if self.strategy == "fsdp" and self.precision == "fp16":
            raise UserError("FSDP trains in bf16 or fp32; use --trainer.precision bf16, or another strategy for fp16")
        if self.cuda_graphs and (self.strategy != "ddp" or self.activation_checkpointing):
            raise UserError(
                "trainer.cuda_graphs needs weights and activations that stay in place; "
                "use --strategy ddp without trainer.activation_checkpointing, or --trainer.compile true"
            )
        if self.offload and self.strategy != "deepspeed":
            raise UserError("trainer.offload needs --strategy deepspeed")
        if self.shard_size is not None and self.strategy != "fsdp":
            raise UserError("trainer.shard_size needs --strategy fsdp")


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = None
    minutes: float | None = 30
    keep_last: int = 3
    keep_best: int = 1
    keep_every: int | None = None
    folder: str | None = None
    """A path or fsspec URL. None is `checkpoints` in the run folder."""
    background: bool = True

    def __post_init__(self) -> None:
        require_at_least(self, "checkpoint.", every=1, minutes=0, keep_last=1, keep_best=0, keep_every=1)


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    log_checkpoints: bool = False
