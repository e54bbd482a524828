"""The LightningModule of every architecture. It turns per-group losses into the recipe's update."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.datamodule import MicroBatch, Skip
from datamodules.shards.shardset import ShardSet
from datamodules.workers.loading import to_device
from pipeline.core import chance
from pipeline.core.devices import Readout, autocast, generator_of
from pipeline.core.weights import MEMORY, load_matching, named_tensors
from pipeline.distributed.cluster import Cluster
from pipeline.distributed.gradients import touching
from pipeline.distributed.negatives import gather_pool, with_live_rows
from pipeline.hub.exporting import LIGHTNING_KEY, lightning_fields
from pipeline.layers.runtime.execution import Execution
from pipeline.models.common.added.matching import MATCHING
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.registry import find_architecture
from pipeline.runs.state import LoopState
from pipeline.tasks.evaluation import Result
from pipeline.training import trainer_checks
from pipeline.training.assembly import StageSettings, StageSource, trainable_network, whole_copy
from pipeline.training.continuing import changes_from, identity_of
from pipeline.training.loop_progress import loop_state_after
from pipeline.training.optimizer import Adam, learning_rate_at, parameter_groups
from pipeline.training.parallelism.strategies import Borrowed, Parallelism
from pipeline.training.performance.choosing import Choice
from pipeline.training.recipe_datamodule import RecipeDataModule
from pipeline.training.step import Step, StepHooks

log = logging.getLogger("vidlang")

T = TypeVar("T")

_COMPILING_SECONDS = 1800
"""What a trial may take, however short a timeout suits the steps."""
_WRAPPING_SECONDS = 300
"""The same for a strategy's set-up."""
_OF_ONE_FIT = ("adam", "last_step", "step_callbacks", "_borrowed", "_resumed")


class VideoTextModule(LightningModule):
    """One stage of a recipe, as `from_recipe` gives it.

    A Lightning batch is a micro-batch. The module sets `accumulate_grad_batches` so that a step takes the recipe's
    global batch, on any number of ranks.
    """

    source: StageSource
    adam: Adam
    choice: Choice
    last_step: Step
    validation_result: Result
    step_callbacks: tuple[StepHooks, ...] = ()
    logs_steps = True
    """False spares the host `self.log`, where no callback would read it."""
    logs_to_loggers = True
    """False where the loggers get these figures from elsewhere."""
    tallies = False
    """Whether this step also fills `step_figures`."""
    step_figures: Tensor
    """This rank's part of each objective's accuracy and chance level, as `chance.readable` takes them."""
    _borrowed: Borrowed | None = None
    _resumed: tuple[dict[str, Tensor], dict[str, float]] | None = None

    def __init__(self, network: Network, settings: StageSettings, state: LoopState) -> None:
        super().__init__()
        self.network, self.settings, self.state = network, settings, state
        self._choose_objectives(settings.stage.weights)
        # Grouped before any strategy flattens or empties the parameters, which hides their shapes.
        self._groups = self._group_names()
        self._pools: dict[str, list[Tensor]] = {}
        self._remembered: list[dict[str, Tensor]] = []
        self._keys: list[str] = []
        self._skips: list[Skip] = []
        self._sums: dict[str, float] | None = None
        self._is_last_micro_batch = False
        self.is_between_steps, self.current_step = True, state.step
        self.stop_reasons: set[str] = set()
        self.learning_rate = 0.0
        self.step_losses = torch.zeros(len(self.weights))
        """This rank's part of each objective's loss in the current step. The parts of all ranks add up to it."""

    @staticmethod
    def of(source: StageSource, state: LoopState) -> VideoTextModule:
        """For the stage that takes the step after `state`. An architecture may be a subclass with hooks of its own."""
        recipe, stage, architecture = source.recipe, source.stage, find_architecture(source.recipe.architecture)
        steps, seed = state.stage_of(state.step)[1], recipe.trainer.seed
        settings = StageSettings(recipe.stages[stage], steps, recipe.optimizer, recipe.plan(stage), "fp32", seed)
        kind = architecture if issubclass(architecture, VideoTextModule) else VideoTextModule
        module = kind(trainable_network(source.model, recipe, stage), settings, state)
        module.source = source
        module.save_hyperparameters(recipe.to_dict())
        return module

    def datamodule(self) -> RecipeDataModule:
        """The shards that the module was made for, as the batches that it takes."""
        return RecipeDataModule(self.source)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for weight averaging or a spawned rank, is part of no fit."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _OF_ONE_FIT}
        return state | {"settings": replace(self.settings, execution=Execution()), "_pools": {}, "_remembered": []}

    # Joining a Trainer.

    @property
    def parallelism(self) -> Parallelism:
        trainer = self.trainer
        if isinstance(trainer.strategy, Parallelism):
            return trainer.strategy
        if self._borrowed is None or self._borrowed.strategy is not trainer.strategy:
            config = self.source.recipe.trainer
            precision = trainer_checks.precision_of(trainer, config)
            self._borrowed = Borrowed(trainer.strategy, Cluster.of(trainer, config.timeout_seconds), precision)
        return self._borrowed

    @property
    def cluster(self) -> Cluster:
        return self.parallelism.cluster

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        self.step_callbacks = tuple(one for one in trainer.callbacks if isinstance(one, StepHooks))
        self.stop_reasons, self.is_between_steps, self.current_step = set(), True, self.state.step
        parallelism, settings, validates = self.parallelism, self.settings, self.source.validation is not None
        if stage == "validate" and not validates:
            raise UserError("there is nothing to validate on; give from_recipe val_shards=")
        if stage != "fit":
            return
        if not isinstance(trainer.datamodule, RecipeDataModule):
            raise UserError("the recipe decides what a batch holds; use `fit(module, datamodule=module.datamodule())`")
        trainer_checks.check_callbacks(trainer.callbacks, settings.stage.weights, parallelism.sharded, validates)
        trainer_checks.check_averaging(trainer.callbacks, settings.optimizer)
        trainer_checks.check_limits(trainer, settings.steps.stop, validates)
        if not validates:
            trainer.limit_val_batches = 0
        cluster, precision, alive = self.cluster, parallelism.precision, partial(self.show_progress, _COMPILING_SECONDS)
        self.choice = self.source.choose(self.network, parallelism, settings.steps, self.state.step, alive)
        plan = self.source.recipe.plan(self.source.stage, cluster.world_size)
        plan = replace(plan, groups_per_micro_batch=self.choice.groups_per_micro_batch)
        execution = replace(self.choice.path.apply(self.network, cluster.device), team=cluster.team_for(plan))
        self.settings = replace(settings, plan=plan, precision=precision, execution=execution)
        in_epoch = self.source.steps_per_epoch
        self._steps_per_epoch = trainer_checks.fit_to_steps(trainer, settings.steps.stop, in_epoch, plan.micro_batches)
        self.show_progress(_WRAPPING_SECONDS)

    def configure_model(self) -> None:
        self.parallelism.shard(self.network)

    def configure_optimizers(self) -> Adam:
        parameters, earlier = dict(self.network.named_parameters()), vars(self).get("adam")
        groups = [{**group, "params": [parameters[name] for name in group["params"]]} for group in self._groups]
        self.adam = Adam(groups, self.settings.optimizer, self.parallelism.gradients)
        self.adam.state.update(earlier.state if earlier else {})  # A second fit goes on where the first stopped.
        self._set_learning_rate()
        return self.adam

    def on_fit_start(self) -> None:
        resumed, self._resumed = self._resumed, None
        self.parallelism.restore(self.network, self.adam, *(resumed or ({}, {})))
        if self.trainer.global_step != self.state.step:
            self.trainer.fit_loop.load_state_dict(self._loop_state())

    def on_train_start(self) -> None:
        self._set_learning_rate()  # A checkpoint has brought its own, which a changed schedule does not share.

    # A step.

    def begin_micro_batch(self, batch: MicroBatch[Any]) -> None:
        """The DataModule calls it ahead of the callbacks, which then see the step's objectives."""
        if not batch.index:
            self.is_between_steps, self.current_step = False, self.state.step + 1
            self._keys, self._skips, self._remembered = [], [], []
            self.choose_task()
        self._keys += batch.keys
        self._skips += batch.skips
        self._is_last_micro_batch = batch.index == self.settings.plan.micro_batches - 1

    def choose_task(self) -> None:
        self.network.step = self.state.step
        self._choose_objectives(self.settings.stage.weights_at(self.settings.seed, self.state.step))

    def on_train_batch_start(self, batch: MicroBatch[Any], batch_idx: int) -> None:
        if batch.index:
            return
        device = self.cluster.device
        self.step_losses = torch.zeros(len(self.weights), device=device)
        if self.pooled and self.settings.plan.micro_batches > 1:
            with torch.no_grad():
                self._fill_pools([self._run(to_device(one, device), i) for i, one in enumerate(batch.step_batches)])

    def training_step(self, batch: MicroBatch[Any], batch_idx: int) -> Tensor:
        plan = self.settings.plan
        # Counted from here, so that the round that only fills the pools is not taken for useful work.
        counts_as_it_goes = self.network.task or not self.weights.keys().isdisjoint(MATCHING)
        self.settings.execution.flops = 0 if counts_as_it_goes else None
        with chance.tallying(self.tallies) as tally:
            output = self._run(batch.batch, batch.index)
            self._remembered.append(output.remembered or {})
            if self.pooled and plan.micro_batches == 1:
                self._fill_pools([output])
            with autocast(self.cluster.device, "fp32"):  # Whatever the Trainer has put around this hook.
                losses = torch.stack([self._loss(name, output, batch) for name in self.weights])
        if self.tallies:
            self._add_figures(tally, batch)
        self.step_losses += losses.detach() / (plan.world_size * plan.micro_batches)
        total = torch.stack([weight * loss for weight, loss in zip(self.weights.values(), losses, strict=True)]).sum()
        if self.parallelism.waits_for_every_parameter:
            total = touching(total, self.network)
        # The factor is 1, or NaN if the loss is not finite. That reaches every rank's gradient norm, so all skip.
        return total * (total.detach() * 0 + 1)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=not self.parallelism.keeps_gradients)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.parallelism.clip(self.adam)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        optimizer.step(closure=optimizer_closure)
        if not self._is_last_micro_batch:  # DeepSpeed comes here after each, and accumulates by itself.
            return
        self.end_step()
        state, norm = self.state, self.parallelism.gradient_norm()
        state.step += 1
        state.position += self.settings.plan.global_batch_size
        kind = f"{self.source.stage}/{'+'.join(self.weights)}/{self.network.loss_phase}"
        taken = self.weights, self.learning_rate, Readout(norm, self.step_losses), self._keys, self._skips
        self.last_step = Step(state.step, state.position, kind, *taken)
        self.is_between_steps, self._sums = True, None
        self._set_learning_rate()
        if self.logs_steps:
            self._log_step(norm)

    @torch.no_grad()
    def end_step(self) -> None:
        """Let the network update its memory. Every rank must call it."""
        parts, self._remembered = self._remembered, []
        parallelism = self.parallelism
        if self.network.updates_memory:
            plan, rank = self.settings.plan, parallelism.cluster.rank
            remembered = {name: gather_pool([one[name] for one in parts], plan, rank) for name in parts[0]}
            taken = parallelism.gradient_norm().isfinite().to(parallelism.cluster.device)
            self.network.after_step_if(taken, remembered, partial(parallelism.exact_weights, self.network))

    # Validation.

    def validation_step(self, batch: ShardSet, batch_idx: int) -> None:
        """The one batch is the whole set, which the ranks share out among themselves."""
        network, averaging = self.network, vars(self).get("adam") if self.settings.optimizer.average_decay else None
        if self.parallelism.sharded or averaging:
            network = whole_copy(network, self.source, self.parallelism, averaging)
        with autocast(self.cluster.device, "fp32"):
            result = self.source.validation_on(batch).run(network.eval(), self.cluster, self._showing_progress)
        self.validation_result = result
        if self.logs_steps:
            scores = {f"val/{name}": score for name, score in result.scores.items()}
            self.log_dict(scores, logger=self._to_loggers, batch_size=1, sync_dist=True, reduce_fx="max")

    def on_validation_model_zero_grad(self) -> None:
        """Gradients stay where graphs and reducers expect them."""

    # What callbacks ask for.

    def is_due(self, every: int) -> bool:
        """Whether the step just taken is a multiple of `every`, or the stage's last."""
        return self.state.step % every == 0 or self.state.step == self.settings.steps.stop

    def summed(self, name: str) -> float:
        """One of the callbacks' `numbers_to_sum`. The first call after a step is a collective."""
        if self._sums is None:
            own = {key: value for one in self.step_callbacks for key, value in one.numbers_to_sum(self).items()}
            self._sums = dict(zip(own, self.cluster.sum(*own.values()), strict=True))
        return self._sums[name]

    def confirm_step(self, is_last: bool = False) -> None:
        """Raises if the step just taken shows that the run has diverged. Every rank must call it."""
        for callback in self.step_callbacks:
            callback.confirm_step(self, is_last)

    def stop(self, reason: str) -> None:
        """Interrupt the fit after this step, whatever its `min_steps`. Every rank must call it."""
        loop = self.trainer.fit_loop
        self.stop_reasons.add(reason)
        self.trainer.should_stop, loop.min_epochs, loop.epoch_loop.min_steps = True, None, None

    def show_progress(self, next_within_seconds: float = 0) -> None:
        for callback in self.step_callbacks:
            callback.on_progress(next_within_seconds)

    def report(self, figures: dict[str, Any]) -> None:
        """Log figures that are the same on every rank."""
        if self.logs_steps:
            self.log_dict(figures, logger=self._to_loggers)

    # Checkpoints.

    def continue_from(self, state: LoopState) -> None:
        vars(self.state).update(vars(state), stage_steps=self.state.stage_steps, stopped_early=False)
        self.current_step = state.step

    def resume_optimizer(self, moments: dict[str, Tensor], loss_scaler: dict[str, float]) -> None:
        """They are loaded when the fit starts, into whatever shape its strategy gives them."""
        self._resumed = moments, loss_scaler

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        source = self.source
        memory = {name: tensor for name, tensor in named_tensors(self.network).items() if name.startswith(MEMORY)}
        run = {"loop": asdict(self.state), "stage": source.stage, "run": identity_of(source.recipe, source.shards)}
        checkpoint[LIGHTNING_KEY] = lightning_fields(source.model, memory, self.state) | run

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        source, saved = self.source, checkpoint.get(LIGHTNING_KEY)
        if saved is None or saved["tokenizer"] != source.model.tokenizer.definition:
            raise UserError("ckpt_path is of a model with another vocabulary; to start from it, give from_recipe init=")
        load_matching(self.network, saved["memory"])
        if self.trainer.state.fn != "fit":
            return
        if list(saved["loop"]["stage_steps"]) != list(self.state.stage_steps) or saved["stage"] != source.stage:
            raise UserError(
                f"ckpt_path is of another run's stage {saved['stage']}; to start from it, give from_recipe init="
            )
        for change in changes_from(saved["run"], source.recipe, source.shards).values():
            log.warning(f"going on from ckpt_path although {change}")
        self.continue_from(LoopState(**saved["loop"]))
        checkpoint["loops"]["fit_loop"] = self._loop_state()

    @classmethod
    def load_from_checkpoint(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise UserError(
            "a module needs its shards. Use `pipeline.load(PATH)` to run the model, `from_recipe(..., init=PATH)` to "
            "start from its weights, or `Trainer.fit(..., ckpt_path=PATH)` to continue"
        )

    def _loop_state(self) -> dict[str, Any]:
        step = self.state.step
        return loop_state_after(self.trainer, step, step - self.settings.steps.start, self._steps_per_epoch)

    @property
    def _to_loggers(self) -> bool:
        return self.logs_to_loggers and bool(self.trainer.loggers)

    def _log_step(self, gradient_norm: Tensor) -> None:
        """Only tensors on the device, so that nothing waits for it."""
        sums = self.step_losses.clone()
        if self.cluster.world_size > 1:
            torch.distributed.all_reduce(sums)
        losses = dict(zip(self.weights, sums, strict=True))
        total = torch.stack([self.weights[name] * loss for name, loss in losses.items()]).sum()
        self.log("loss", total, prog_bar=self.trainer.progress_bar_callback is not None, logger=self._to_loggers)
        self.report({f"loss/{name}": loss for name, loss in losses.items()} | {"gradient_norm": gradient_norm})

    def _showing_progress(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.show_progress()
            yield item

    def _set_learning_rate(self) -> None:
        """For the next step, so that monitors see it and other callbacks may change it."""
        steps = self.settings.steps
        step = min(self.state.step - steps.start, len(steps) - 1)
        self.learning_rate = learning_rate_at(self.settings.stage, step, len(steps))
        self.adam.begin_step(step, self.learning_rate)

    def _choose_objectives(self, weights: dict[str, float]) -> None:
        self.weights = weights
        self.pooled = [name for name in self.settings.stage.global_negatives if name in weights]

    def _group_names(self) -> list[dict[str, Any]]:
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        groups = parameter_groups(self.network, self.settings.optimizer, self.settings.stage)
        return [{**group, "params": [names[parameter] for parameter in group["params"]]} for group in groups]

    def _run(self, batch: Any, index: int) -> Losses:
        cluster = self.cluster
        keys = [self.settings.seed, self.state.step, cluster.rank, index]
        seed = int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])
        generator_of(cluster.device).manual_seed(seed)
        # Entered here because DeepSpeed's engine turns off an autocast that surrounds it.
        with self.settings.execution.active(), autocast(cluster.device, self.settings.precision):
            return self.network(batch, tuple(self.weights))

    def _fill_pools(self, outputs: list[Losses]) -> None:
        plan, rank = self.settings.plan, self.cluster.rank
        for name in self.pooled:
            sides = zip(*(output.embeddings[name] for output in outputs), strict=True)
            self._pools[name] = [gather_pool(list(parts), plan, rank) for parts in sides]

    def _loss(self, name: str, output: Losses, batch: MicroBatch[Any]) -> Tensor:
        """A value whose mean over ranks and micro-batches is the step's loss for this objective."""
        plan, rank = self.settings.plan, self.cluster.rank
        if name in self.pooled:
            sides = zip(self._pools[name], output.embeddings[name], strict=True)
            whole = [with_live_rows(pool, live, plan, rank, batch.index)[None] for pool, live in sides]
            return self.network.pool_losses(name, *whole)[0]
        if name in output.embeddings:
            pools = (side.unflatten(0, (-1, plan.group_size)) for side in output.embeddings[name])
            return self.network.pool_losses(name, *pools).sum() * self._group_share(batch)
        return output.by_group[name].sum() * self._group_share(batch)

    def _group_share(self, batch: MicroBatch[Any]) -> float:
        plan = self.settings.plan
        share = 0.0 if batch.filler else 1 / len(plan.team_of(self.cluster.rank))
        return share * plan.world_size * plan.micro_batches / plan.groups

    def _add_figures(self, tally: chance.Tally, batch: MicroBatch[Any]) -> None:
        plan, none = self.settings.plan, self.step_losses.new_zeros(1, chance.COLUMNS)
        rows = [
            tally.by_objective.get(name, none).sum(0) * (1 if name in self.pooled else self._group_share(batch))
            for name in self.weights
        ]
        own = torch.stack(rows) / (plan.world_size * plan.micro_batches)
        self.step_figures = self.step_figures + own if batch.index else own
