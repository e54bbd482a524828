"""One stage of a run as one `Trainer.fit`, with its own network, wrapping and optimiser."""

import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from datamodules.batches.clip_readers import ClipReader
from datamodules.core.errors import UserError
from datamodules.datamodule import BatchCollator, VideoTextDataModule
from datamodules.shards.shardset import ShardSet
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.config.schema import Recipe
from pipeline.config.sections import TrainerConfig
from pipeline.core.devices import Precision, pick_precision
from pipeline.distributed.cluster import Cluster
from pipeline.jobs.run import Run
from pipeline.jobs.supervisor import Supervisor
from pipeline.layers.transformer import Layer
from pipeline.models.common.added.batch import AddingCollator
from pipeline.models.common.base import Network
from pipeline.models.common.pairs import JointEncoder
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.saved_model import SavedModel
from pipeline.tasks.common.base import TaskCollator
from pipeline.tasks.registry import find_task
from pipeline.training.lightning_module import StageSettings, VideoTextModule
from pipeline.training.optimizer import scale_of
from pipeline.training.parallelism.strategies import FullySharded, JoinedEnvironment, OneDevice, Replicated
from pipeline.training.performance.choosing import Chooser
from pipeline.training.performance.fast_path import Offer
from pipeline.training.performance.trials import Trials

log = logging.getLogger("vidlang")

_COMPILING_SECONDS = 1800
"""What a trial may take, however short a timeout suits the steps."""
_WRAPPING_SECONDS = 300
"""The same for a strategy's set-up."""
_NEEDLESS_WARNINGS = (
    ".*module.s. in eval mode.*",  # A backbone always is.
    ".*GPU available but not used.*",
    ".*number of training batches.*",
    ".*LeafSpec.*",
    "`broadcast_buffers` is deprecated.*",  # Its successor is not in every torch that we support.
    ".*returned a view tensor.*",  # Nothing changes a network's outputs in place.
    ".*`torch.distributed.* is deprecated.*",
    "barrier..: using the device under current context.*",  # Each rank has set its own.
    ".*`srun` command is available.*",
)


def fit_stage(
    run: Run,
    model: SavedModel,
    checkpoint: Checkpoint | None,
    shards: ShardSet,
    reader: ClipReader,
    callbacks: Sequence[Callback],
) -> None:
    """Train from `run.state` until its stage ends, a signal comes or records are to be passed over.

    The last step is then being saved, unless the run has diverged.
    """
    recipe, state, cluster = run.recipe, run.state, run.cluster
    name, steps = state.stage_of(state.step)
    precision = training_precision(recipe.trainer, cluster.device)
    architecture = find_architecture(recipe.architecture)

    network = trainable_network(model, recipe, name)
    offer = cluster.on_every_rank(lambda: Offer.of(network, recipe, cluster.device, precision))
    trials = trials_for(model, recipe, name, shards, reader, cluster.device, cluster.world_size)
    chooser = Chooser(trials, offer, cluster, run.reporter.path, partial(run.watchdog.feed, _COMPILING_SECONDS))
    choice = chooser.choose(len(steps), starts_stage=state.step == steps.start)
    plan = replace(recipe.plan(name, cluster.world_size), groups_per_micro_batch=choice.groups_per_micro_batch)
    execution = replace(choice.path.apply(network, cluster.device), team=cluster.team_for(plan))
    settings = StageSettings(
        recipe.stages[name], steps, recipe.optimizer, plan, precision, recipe.trainer.seed, execution
    )
    module_class = architecture if issubclass(architecture, VideoTextModule) else VideoTextModule
    module = module_class(network, settings, state)
    known_skips = cluster.on_first_rank(lambda: run.reporter.known_skips)
    data = VideoTextDataModule(
        shards,
        collators_by_step(recipe, name, model, reader, state.step),
        plan,
        steps=steps.stop - state.step,
        seed=recipe.trainer.seed,
        first_position=state.position,
        rank=cluster.rank,
        workers=recipe.trainer.workers,
        known_skips=known_skips,
        whole_steps=bool(module.pooled),
        pin_memory=cluster.device.type == "cuda",
        decode_deadline=recipe.trainer.decode_deadline,
        records_in_flight=recipe.trainer.records_in_flight,
    )
    resumes = checkpoint is not None and checkpoint.is_within_stage(state)
    supervisor = Supervisor(run, name, checkpoint if resumes else None)

    strategy = _strategy(recipe, cluster, precision)
    if cluster.rank == 0:
        log.info(f"stage {name} from step {state.step}, {_strategy_name(recipe, cluster)}: {strategy.describe()}")
        log.info(
            "\n".join([f"{precision} with {choice.path}; passes a step: {plan.micro_batches}", *choice.describe()])
        )
    trainer = Trainer(
        accelerator=cluster.device.type,
        devices=cluster.local_size,
        num_nodes=cluster.world_size // cluster.local_size,
        strategy=strategy,
        plugins=[JoinedEnvironment(cluster)],
        accumulate_grad_batches=plan.micro_batches,
        max_epochs=1,
        callbacks=[supervisor, *callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        deterministic=recipe.trainer.deterministic,
    )
    # Lightning's SIGTERM handler runs a collective, which hangs the job unless every rank got the signal.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # It also broadcasts that handler's flag before every pass, and waits for the device to read it.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    run.watchdog.feed(_WRAPPING_SECONDS)
    # A rank has one device, and handing each backward pass to that device's thread costs the host milliseconds.
    with run.reporter.progress_bar(name, state), torch.autograd.set_multithreading_enabled(False):
        trainer.fit(module, datamodule=data)
    strategy.release()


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
        task.prepare()
        return TaskCollator(task, task.viewer(reader))
    architecture = find_architecture(recipe.architecture)
    own = tuple(name for name in objectives if name in architecture.objectives)
    collator = architecture.collator_class(data, model.tokenizer, reader, own, model.spec.model)
    if added := tuple(name for name in objectives if name not in own):
        video = getattr(reader, "video", reader)  # Without the other streams that a model's reader may add.
        return AddingCollator(collator if own else None, recipe.added, model.tokenizer, video, data.max_tokens, added)
    return collator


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
    for name, parameter in network.named_parameters(remove_duplicate=False):
        if scale_of(recipe.stages[stage], name) == 0:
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
    parts = network.parts_trained_by(own) if own else []
    if len(own) < len(objectives):
        assert isinstance(network, JointEncoder)
        heads = [network.added[name] for name in objectives if name in model.spec.added]
        return [*parts, *network.encoder_parts(), *heads]
    return parts


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without Lightning's advice about settings that vidlang makes on purpose."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def _strategy(recipe: Recipe, cluster: Cluster, precision: Precision) -> Any:
    if recipe.trainer.strategy == "deepspeed":
        from pipeline.training.parallelism.zero import Zero

        return Zero(cluster, precision, recipe.trainer, recipe.optimizer)
    if recipe.trainer.strategy == "fsdp":
        return FullySharded(cluster, precision, recipe.trainer.shard_size)
    return Replicated(cluster, precision) if cluster.world_size > 1 else OneDevice(cluster, precision)


def _strategy_name(recipe: Recipe, cluster: Cluster) -> str:
    trainer = recipe.trainer
    if trainer.strategy == "deepspeed":
        return f"ZeRO {trainer.zero_stage}" + (" with offload" if trainer.offload else "")
    return "one device" if trainer.strategy == "ddp" and cluster.world_size == 1 else trainer.strategy.upper()
