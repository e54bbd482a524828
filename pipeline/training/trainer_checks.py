"""Refusing, by name and before the first step, what a Trainer is set to do and a recipe cannot."""

from collections.abc import Collection, Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from datamodules.core.errors import UserError
from pipeline.config.sections import OptimizerConfig, TrainerConfig
from pipeline.core.devices import Precision

_PRECISIONS: dict[str, Precision] = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
_UNWORKABLE: dict[type[Callback], str] = {
    callbacks.StochasticWeightAveraging: "it replaces the recipe's schedule; use WeightAveraging or EMAWeightAveraging",
    callbacks.LearningRateFinder: "the recipe's schedule sets the rate; try values of stages.NAME.learning_rate",
    callbacks.BatchSizeFinder: "the recipe fixes the batch, and micro-batches are already sized to fit a GPU",
    callbacks.GradientAccumulationScheduler: "accumulation follows from stages.NAME.global_batch_size; use stages",
    callbacks.BaseFinetuning: "what trains is fixed for a stage; use stages.NAME.learning_rate_scales, where 0 freezes",
    callbacks.ModelPruning: "it renames parameters, which checkpoints and exports store by name",
}
_LOGGED = ("loss", "gradient_norm", "samples_per_second", "tokens_per_second", "mfu", "step", "epoch")


def precision_of(trainer: Trainer, config: TrainerConfig) -> Precision:
    """That of a Trainer with one of Lightning's own strategies, which is refused unless it suits the recipe."""
    strategy, device = trainer.strategy, trainer.strategy.root_device.type
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise UserError(
            f"Lightning's {type(strategy).__name__} would clip and save these models wrongly. Use strategy='ddp', or "
            "shard with `vidlang train --strategy fsdp` or `deepspeed`, which take the same callbacks and loggers"
        )
    if device not in ("cpu", "cuda") or config.accelerator not in ("auto", device):
        wanted = "'cpu' or 'cuda'" if config.accelerator == "auto" else f"'{config.accelerator}', as the recipe asks"
        raise UserError(f"the Trainer runs on {device}; give it accelerator={wanted}")
    if (precision := _PRECISIONS.get(trainer.precision)) is None:
        raise UserError(f"precision={trainer.precision!r} lacks fp32 weights; use {', '.join(map(repr, _PRECISIONS))}")
    if config.precision not in ("auto", precision):
        wanted = next(name for name, ours in _PRECISIONS.items() if ours == config.precision)
        raise UserError(f"the recipe's trainer.precision is {config.precision}; give the Trainer precision={wanted!r}")
    if config.cuda_graphs and trainer.world_size > 1:
        raise UserError("trainer.cuda_graphs does not work under Lightning's DDP; leave it out, or use `vidlang train`")
    return precision


def check_limits(trainer: Any, steps: int, validates: bool) -> None:
    if trainer.gradient_clip_val:
        raise UserError("the optimiser clips gradients itself; for gradient_clip_val, set optimizer.max_gradient_norm")
    if trainer.overfit_batches:
        raise UserError("overfit_batches would not repeat any batch; to overfit, train on shards with few records")
    for name in ("max_steps", "min_steps"):
        if (asked := getattr(trainer, name) or 0) > steps:
            raise UserError(f"{name} is {asked} and the schedule ends at step {steps}; give from_recipe steps={asked}")
    if not validates and (trainer.val_check_interval != 1.0 or trainer.check_val_every_n_epoch != 1):
        raise UserError("val_check_interval and check_val_every_n_epoch need `from_recipe(..., val_shards=...)`")


def fit_to_steps(trainer: Any, steps: int, steps_per_epoch: int, micro_batches: int) -> int:
    """Have the Trainer take whole steps, and no more than the schedule has. Returns the steps in one of its epochs."""
    if trainer.accumulate_grad_batches not in (1, micro_batches):
        raise UserError(
            f"accumulate_grad_batches is {trainer.accumulate_grad_batches}, and the recipe's batch takes "
            f"{micro_batches} micro-batches here. Leave it out, and set stages.NAME.global_batch_size for another batch"
        )
    trainer.accumulate_grad_batches = micro_batches
    if trainer.fast_dev_run:
        trainer.limit_train_batches = int(trainer.fast_dev_run) * micro_batches
    whole, limit = steps_per_epoch * micro_batches, trainer.limit_train_batches
    in_epoch = min(whole, limit) if isinstance(limit, int) else int(whole * limit)
    if in_epoch % micro_batches:
        raise UserError(
            f"limit_train_batches={limit} ends an epoch within a step; use a multiple of {micro_batches} micro-batches"
        )
    if trainer.max_steps == -1:
        trainer.fit_loop.epoch_loop.max_steps = steps
    if isinstance(trainer.val_check_interval, int) and trainer.val_check_interval > in_epoch:
        trainer.check_val_every_n_epoch = None  # Then it counts across epochs, whose length few users know.
    return max(1, in_epoch // micro_batches)


def check_averaging(given: Sequence[Callback], optimizer: OptimizerConfig) -> None:
    if optimizer.average_decay and any(isinstance(one, callbacks.WeightAveraging) for one in given):
        raise UserError(
            "a checkpoint holds one average of the weights; leave out optimizer.average_decay or the callback"
        )


def check_callbacks(given: Sequence[Callback], objectives: Collection[str], sharded: bool, validates: bool) -> None:
    logged = [*_LOGGED, *(f"{kind}/{name}" for name in objectives for kind in ("loss", "accuracy"))]
    may_log_more = any(not type(one).__module__.startswith(("lightning.", "pipeline.")) for one in given)
    for callback in given:
        name = type(callback).__name__
        for kind, why in _UNWORKABLE.items():
            if isinstance(callback, kind):
                raise UserError(f"{name} cannot be used, because {why}")
        if sharded and isinstance(callback, callbacks.WeightAveraging):
            raise UserError(f"{name} needs the whole model on each rank; use optimizer.average_decay instead")
        if not isinstance(callback, callbacks.EarlyStopping | callbacks.ModelCheckpoint) or not callback.monitor:
            continue
        if callback.monitor.startswith("val/") and not validates:
            raise UserError(f"{name} monitors {callback.monitor}, and nothing is validated; give the run val_shards")
        if not (callback.monitor in logged or callback.monitor.startswith(("val/", "lr-")) or may_log_more):
            raise UserError(
                f"{name} monitors {callback.monitor}, which is not logged. Monitor loss, "
                f"{', '.join(f'loss/{name}' for name in objectives)}, or with val_shards a score such as val/R@1"
            )
