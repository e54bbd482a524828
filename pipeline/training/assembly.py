"""The parts of one stage of a recipe: its network, its collators, its trials and its validation."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from datamodules.batches.batching import BatchPlan
from datamodules.batches.clip_readers import ClipReader
from datamodules.core.errors import UserError
from datamodules.datamodule import BatchCollator
from datamodules.shards.shardset import ShardSet
from pipeline.config.schema import Recipe
from pipeline.config.sections import OptimizerConfig, Stage, TrainerConfig
from pipeline.core.devices import Precision, pick_precision
from pipeline.core.weights import is_within
from pipeline.layers.adapters import is_adapter
from pipeline.layers.kernels.attention import attending_parts
from pipeline.layers.runtime.execution import Execution
from pipeline.layers.transformer import Layer
from pipeline.models.common.added.batch import AddingCollator
from pipeline.models.common.added.matching import MATCHING, parts_matched_by
from pipeline.models.common.base import Network
from pipeline.models.common.pairs import ClipEncoder, JointEncoder
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import open_reader
from pipeline.tasks.common.base import TaskCollator
from pipeline.tasks.evaluation import Evaluation
from pipeline.tasks.registry import find_task
from pipeline.tasks.tuning import task_on
from pipeline.training.optimizer import Adam, check_scales, scale_of
from pipeline.training.parallelism.strategies import Parallelism
from pipeline.training.performance.choosing import Choice, Chooser
from pipeline.training.performance.fast_path import Offer
from pipeline.training.performance.trials import Trials


@dataclass(frozen=True)
class StageSettings:
    stage: Stage
    steps: range
    optimizer: OptimizerConfig
    plan: BatchPlan
    precision: Precision
    seed: int
    execution: Execution = field(default_factory=Execution)


@dataclass
class StageSource:
    """What a LightningModule and its DataModule are made from."""

    recipe: Recipe
    stage: str
    model: SavedModel
    shards: ShardSet
    reader: ClipReader
    validation: Evaluation | None = None
    known_skips: Mapping[tuple[int, str], str] = field(default_factory=dict)
    choices_folder: Path | None = None
    """Where rank 0 keeps what its trials measured."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of the module, as for weight averaging, needs no second copy of the first weights."""
        return self

    @property
    def steps_per_epoch(self) -> int:
        """The fewest that visit every record. Positions run on across epochs, so the last step is a whole one."""
        return -(-len(self.shards) // self.recipe.stages[self.stage].global_batch_size)

    def choose(
        self, network: Network, parallelism: Parallelism, steps: range, step: int, still_alive: Callable[[], None]
    ) -> Choice:
        """How to run the stage from `step` on, by trial. Every rank must call it."""
        recipe, cluster, precision = self.recipe, parallelism.cluster, parallelism.precision
        offer = cluster.on_every_rank(lambda: Offer.of(network, recipe, cluster.device, precision))
        if parallelism.waits_for_every_parameter and offer.paths[0].cuda_graphs:
            offer = offer.without_graphs("Lightning's DDP moves the gradients that a graph needs to stay in place")
        trials = trials_for(
            self.model, recipe, self.stage, self.shards, self.reader, cluster.device, cluster.world_size
        )
        trials.precision = precision
        chooser = Chooser(trials, offer, cluster, self.choices_folder, still_alive)
        return chooser.choose(len(steps), starts_stage=step == steps.start)

    def validation_on(self, shards: ShardSet) -> Evaluation:
        if self.validation is None or self.validation.shards is not shards:
            self.validation = validation_for(self.recipe, self.model, shards)
        return self.validation


def checked_reader(recipe: Recipe, model: SavedModel, shards: ShardSet) -> ClipReader:
    """What reads the shards for this model, once the recipe is known to suit both."""
    for stage in recipe.stages.values():
        check_scales(stage, model.weights)
    reader = open_reader(model.spec, shards)
    find_architecture(recipe.architecture).check_shards(recipe, shards)
    return reader


def whole_copy(
    network: Network, source: StageSource, parallelism: Parallelism, averaging: Adam | None = None
) -> Network:
    """Of a sharded network. It lets each rank take any number of clips, where shards would need equal numbers.

    Given an optimiser that is `averaging`, the copy has its average.
    """
    weights = parallelism.whole_weights(network) | (
        parallelism.averaged_weights(network, averaging) if averaging else {}
    )
    whole = SavedModel(source.model.spec, weights, network.tokenizer)
    copy = whole.build().to(parallelism.cluster.device)
    for copied, part in zip(attending_parts(copy), attending_parts(network), strict=True):
        copied.attention_kernel = part.attention_kernel  # The one that passed its check.
    return copy


def validation_for(recipe: Recipe, model: SavedModel, shards: ShardSet) -> Evaluation:
    workers, deadline = recipe.trainer.workers, recipe.trainer.decode_deadline
    reader = open_reader(model.spec, shards)
    task = task_on(model, recipe.task.name if recipe.task else "retrieval", shards, {}, workers)
    return Evaluation(task, shards, reader, workers, deadline=deadline, quick=True)


def trials_for(
    model: SavedModel,
    recipe: Recipe,
    stage: str,
    shards: ShardSet,
    reader: ClipReader,
    device: torch.device,
    ranks: int,
) -> Trials:
    spare = partial(trainable_network, model, recipe, stage)
    collator = partial(collator_for, recipe, recipe.data_in(stage), model, reader)
    return Trials(recipe, stage, spare, collator, shards, device, training_precision(recipe.trainer, device), ranks)


def collator_for(
    recipe: Recipe, data: Any, model: SavedModel, reader: ClipReader, objectives: Collection[str]
) -> BatchCollator[Any, Any]:
    if tuning := model.spec.task:
        task = find_task(tuning.config.name)(model.spec, model.text, tuning)
        task.prepare_training()
        return TaskCollator(task, task.viewer(reader))
    architecture = find_architecture(recipe.architecture)
    own = tuple(name for name in objectives if name in architecture.objectives)
    added = tuple(name for name in objectives if name not in own)
    collator = architecture.collator_class(data, model.tokenizer, reader, own, model.spec.model) if own else None
    if collator is not None and not added:
        return collator
    downstream = (
        architecture.downstream()(model.spec.model, data, model.tokenizer) if set(added) & set(MATCHING) else None
    )
    video = reader if downstream else getattr(reader, "video", reader)  # Without streams that would go unread.
    inputs = model.tokenizer, video, data.max_tokens, added, model.spec.categories, downstream
    return AddingCollator(collator, recipe.added, *inputs)


def collators_by_step(recipe: Recipe, stage: str, model: SavedModel, reader: ClipReader, first_step: int) -> Any:
    """What VideoTextDataModule takes as its collator."""
    if recipe.task:  # One for all steps, as a task keeps what it has opened.
        return collator_for(recipe, recipe.data, model, reader, recipe.stages[stage].weights)
    return partial(_collator_after, first_step, recipe, stage, recipe.data_in(stage), model, reader)


def _collator_after(
    first_step: int, recipe: Recipe, stage: str, data: Any, model: SavedModel, reader: ClipReader, steps: int
) -> BatchCollator[Any, Any]:
    objectives = recipe.stages[stage].weights_at(recipe.trainer.seed, first_step + steps)
    return collator_for(recipe, data, model, reader, objectives)


def training_precision(trainer: TrainerConfig, device: torch.device) -> Precision:
    precision = pick_precision(trainer.precision, device)
    # FSDP has no loss scaling here, so on a GPU without bf16 it stays in fp32.
    return "fp32" if (trainer.strategy, precision) == ("fsdp", "fp16") else precision


def trainable_network(model: SavedModel, recipe: Recipe, stage: str) -> Network:
    network = model.build().train().requires_grad_(False)
    for part in _trained_parts(network, model, recipe, recipe.stages[stage].weights):
        part.requires_grad_(True)
    if recipe.task and recipe.task.frozen:
        for name, part in network.named_children():
            if name != "head":  # Afterwards, because a new decoder shares the word table.
                part.requires_grad_(False)
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise UserError(
                f"{recipe.architecture} needs no new head for this task, so task.frozen leaves nothing to train"
            )
    if network.backbone is not None and recipe.trains_backbone:
        network.backbone.requires_grad_(True)
    frozen = [] if recipe.model.train_text_tower else ["towers.text"]
    adapted = model.spec.lora.parts if model.spec.lora else []
    for name, parameter in network.named_parameters(remove_duplicate=False):
        held_still = any(is_within(name, part) for part in (frozen if is_adapter(name) else [*frozen, *adapted]))
        if held_still or scale_of(recipe.stages[stage], name) == 0:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UserError(f"stages.{stage}.learning_rate_scales freezes every part that its objectives train; raise one")
    for layer in network.modules():
        if isinstance(layer, Layer):
            layer.recompute = recipe.trainer.activation_checkpointing
    return network


def _trained_parts(network: Network, model: SavedModel, recipe: Recipe, objectives: Collection[str]) -> list[nn.Module]:
    if network.task is not None:
        return [network.head, *network.task.parts(network, objectives)]
    own = [name for name in objectives if name in find_architecture(recipe.architecture).objectives]
    parts = list(network.parts_trained_by(own)) if own else []
    parts += parts_matched_by(network, objectives)
    if others := [name for name in objectives if name not in (*own, *MATCHING)]:
        assert isinstance(network, JointEncoder | ClipEncoder)
        return [*parts, *network.encoder_parts(), *(network.added[name] for name in others if name in model.spec.added)]
    return parts
