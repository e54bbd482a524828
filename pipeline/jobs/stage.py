"""One stage of a run as one `Trainer.fit`, with its own network, wrapping and optimiser."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from datamodules.batches.clip_readers import ClipReader
from datamodules.shards.shardset import ShardSet
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.config.schema import Recipe
from pipeline.core.devices import Precision
from pipeline.distributed.cluster import Cluster
from pipeline.distributed.watchdog import dump_stacks_on_request
from pipeline.jobs.callbacks import PassOverRecords, RunCheckpoint, RunLogger, RunReport, ValidationSchedule
from pipeline.jobs.run import Run
from pipeline.models.common.saved_model import SavedModel
from pipeline.training.assembly import StageSource, training_precision
from pipeline.training.callbacks.chance import ChanceMonitor
from pipeline.training.callbacks.divergence import Diverged, DivergenceGuard
from pipeline.training.callbacks.hangs import HangWatchdog
from pipeline.training.callbacks.meter import Throughput
from pipeline.training.callbacks.stopping import SIGNAL, GracefulStop
from pipeline.training.callbacks.tracing import Tracer
from pipeline.training.lightning_module import VideoTextModule
from pipeline.training.parallelism.strategies import FullySharded, JoinedEnvironment, OneDevice, Replicated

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
    ".*WeightAveraging callback with a model that overrides.*",  # It is refused where the model is sharded.
)


def fit_stage(run: Run, model: SavedModel, checkpoint: Checkpoint | None, shards: ShardSet, reader: ClipReader) -> None:
    """Train from `run.state` until its stage ends, something stops it or records are to be passed over.

    The last step has then been saved, unless the run has diverged.
    """
    recipe, state, cluster, extras = run.recipe, run.state, run.cluster, run.extras
    name, steps = state.stage_of(state.step)
    known_skips = cluster.on_first_rank(lambda: run.reporter.known_skips)
    source = StageSource(recipe, name, model, shards, reader, run.validation, known_skips, run.reporter.path)
    module = VideoTextModule.of(source, state)
    module.logs_steps, module.logs_to_loggers = bool(extras.callbacks), False
    extras.reset()

    strategy = _strategy(recipe, cluster, training_precision(recipe.trainer, cluster.device))
    validating: dict[str, Any] = {"val_check_interval": 1, "check_val_every_n_epoch": None}
    trainer = Trainer(
        accelerator=cluster.device.type,
        devices=cluster.local_size,
        num_nodes=cluster.world_size // cluster.local_size,
        strategy=strategy,
        plugins=[JoinedEnvironment(cluster)],
        max_steps=steps.stop,
        callbacks=[*extras.callbacks, *_own_callbacks(run, checkpoint)],
        logger=[*extras.loggers, *([RunLogger(run, module)] if extras.callbacks else [])],
        log_every_n_steps=recipe.trainer.log_every,
        default_root_dir=run.folder / "lightning",
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in extras.callbacks),
        enable_model_summary=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        deterministic=recipe.trainer.deterministic,
        **(validating if run.validation else {"limit_val_batches": 0}),
    )
    if cluster.device.type == "cuda":
        # Before every micro-batch, Lightning broadcasts a flag that GracefulStop has replaced and waits for the device
        # to read it, so the host could never run ahead. No setting or hook turns that off.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    try:
        # A rank has one device, and handing each backward pass to that device's thread costs the host milliseconds.
        with run.reporter.progress_bar(name, state), torch.autograd.set_multithreading_enabled(False):
            trainer.fit(module, datamodule=module.datamodule())
    except Diverged as error:
        run.divergence = error.divergence
    finally:
        dump_stacks_on_request()
    run.stopped = SIGNAL in module.stop_reasons and state.step < state.total_steps and not run.divergence
    strategy.release()


def _own_callbacks(run: Run, checkpoint: Checkpoint | None) -> list[Callback]:
    """In the order in which they act on a step."""
    config, throughput, checkpoints = run.recipe.trainer, Throughput(), RunCheckpoint(run, checkpoint)
    traced = config.profile_step if run.cluster.rank == 0 else None
    chance = ChanceMonitor(partial(run.reporter.event, "at_chance", alert="An objective is at chance"))
    return [
        HangWatchdog(watchdog=run.watchdog),
        GracefulStop(lambda: run.watchdog.signalled),
        run.bad_records,
        DivergenceGuard(config.spike_factor, config.max_bad_steps, run.reporter.skipped_step),
        throughput,
        chance,
        RunReport(run, throughput, chance),
        PassOverRecords(),
        *([ValidationSchedule(config.validate_every, checkpoints)] if run.validation else []),
        *([Tracer(run.state, traced, run.folder)] if traced else []),
        checkpoints,
    ]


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
