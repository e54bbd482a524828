"""The callbacks and the logger that tie a fit to its run folder."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.jobs.run import Run
from pipeline.training.callbacks.base import StepCallback
from pipeline.training.callbacks.chance import ChanceMonitor
from pipeline.training.callbacks.checkpointing import ElasticCheckpoint, OpenStore
from pipeline.training.callbacks.meter import Throughput
from pipeline.training.callbacks.stopping import SIGNAL
from pipeline.training.lightning_module import VideoTextModule

log = logging.getLogger("vidlang")


class RunCheckpoint(ElasticCheckpoint):
    """In the store that the job has opened, and from the checkpoint that it has chosen."""

    def __init__(self, run: Run, resumed: Checkpoint | None) -> None:
        super().__init__(**asdict(replace(run.recipe.checkpoint, folder=run.store.location)))
        self._opened = [OpenStore(run.writer, run.identity, resumed)]

    def open(self, module: VideoTextModule) -> OpenStore:
        return self._opened.pop()


class RunReport(StepCallback):
    """Gives the run's Reporter its progress, its logged steps and its validations."""

    def __init__(self, run: Run, throughput: Throughput, chance: ChanceMonitor | None = None) -> None:
        self._run, self._throughput, self._chance, self._logged_step = run, throughput, chance, run.state.step

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        config, settings, choice = self._run.recipe.trainer, module.settings, module.choice
        strategy = "one device" if config.strategy == "ddp" and trainer.world_size == 1 else config.strategy.upper()
        if config.strategy == "deepspeed":
            strategy = f"ZeRO {config.zero_stage}" + (" with offload" if config.offload else "")
        if trainer.is_global_zero:
            where = f"stage {module.source.stage} from step {module.state.step}"
            log.info(f"{where}, {strategy}: {module.parallelism.describe()}")
            how = f"{settings.precision} with {choice.path}; micro-batches a step: {settings.plan.micro_batches}"
            log.info("\n".join([how, *choice.describe()]))

    def on_step_end(self, trainer: Trainer, module: VideoTextModule) -> None:
        self._run.reporter.advance(module.state.step)
        if module.is_due(self._run.recipe.trainer.log_every):
            self._log(module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._run.scores = module.validation_result.scores
        self._run.reporter.validation(module.state.step, module.validation_result)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if module.state.stopped_early and self._logged_step != module.state.step:
            self._log(module)

    def _log(self, module: VideoTextModule) -> None:
        module.confirm_step()
        step, state = module.last_step, module.state
        losses = dict(zip(step.weights, module.cluster.sum(*step.own_losses), strict=True))
        metrics = {
            "loss": sum(step.weights[name] * loss for name, loss in losses.items()),
            **{f"loss/{name}": loss for name, loss in losses.items()},
            **(self._chance.figures(module) if self._chance else {}),
            "learning_rate": step.learning_rate,
            "gradient_norm": step.gradient_norm,
            "records": state.position,
            "skipped_records": state.skipped_records,
            "skipped_steps": state.skipped_steps,
            **self._throughput.figures(module),
        }
        self._run.reporter.training(state, module.source.stage, metrics)
        self._logged_step = state.step


class PassOverRecords(StepCallback):
    """Leaves out the records that led to a divergence. The next fit starts after them, from the checkpoint."""

    def on_step_end(self, trainer: Trainer, module: VideoTextModule) -> None:
        if any(rollback["skip_after"] == module.state.step for rollback in module.state.rollbacks):
            module.confirm_step()
            if module.state.skip_records():
                module.stop("records to pass over")


class ValidationSchedule(StepCallback):
    """Lets a Trainer that would validate after every micro-batch do so only every so many steps, and at the end."""

    def __init__(self, every: int, checkpoints: ElasticCheckpoint) -> None:
        self._every, self._checkpoints = every, checkpoints

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        ends_early = trainer.should_stop and not module.stop_reasons
        # A signalled job has only its grace period, and the checkpoint comes first.
        is_due = module.is_between_steps and (ends_early or module.is_due(self._every))
        validates = is_due and SIGNAL not in module.stop_reasons and not self._checkpoints.holds_back(module)
        if validates:
            module.confirm_step()
        trainer.limit_val_batches = int(validates)


class RunLogger(Logger):
    """Takes what other callbacks log to `metrics.jsonl` and W&B."""

    name = version = ""

    def __init__(self, run: Run, module: VideoTextModule) -> None:
        super().__init__()
        self._reporter, self._module = run.reporter, module

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Lightning's `step` is one behind the run's."""
        self._reporter.other_metrics(self._module.current_step, metrics)

    def log_hyperparams(self, params: Any, *arguments: Any, **options: Any) -> None:
        """They are in `config.yaml`."""
