"""The callback that acts between steps: it counts, logs, validates, saves and stops, alike on every rank."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.training_data import ForwardPass, Skip
from pipeline.config.recipe import Recipe
from pipeline.devices import Readout, peak_flops
from pipeline.layers.attention import attending_parts
from pipeline.saved_model import ModelSpec, SavedModel
from pipeline.tasks.evaluation import Evaluation
from pipeline.tokenizer import TextTokenizer
from pipeline.training.checkpoint_store import Checkpoint
from pipeline.training.checkpoint_writer import CheckpointWriter
from pipeline.training.cluster import Cluster
from pipeline.training.meter import Meter
from pipeline.training.module import PretrainingModule
from pipeline.training.reporting import Reporter
from pipeline.training.skips import RecentSkips
from pipeline.training.state import LoopState, TrainingError
from pipeline.training.watchdog import Watchdog

T = TypeVar("T")


@dataclass
class Run:
    """What lasts from one stage to the next."""

    recipe: Recipe
    spec: ModelSpec
    tokenizer: TextTokenizer
    state: LoopState
    cluster: Cluster
    reporter: Reporter
    writer: CheckpointWriter
    watchdog: Watchdog
    validation: Evaluation | None
    identity: dict[str, Any]
    """What a checkpoint records, so that a later job can tell whether it continues the same run."""
    scores: dict[str, float] = field(default_factory=dict)
    stopped: bool = False
    recent_skips: RecentSkips = field(default_factory=RecentSkips)


class _Taken(NamedTuple):
    step: int
    gradient_norm: Readout
    own_losses: Tensor
    keys: list[str]


class Supervisor(Callback):
    def __init__(self, run: Run, stage: str, resumed: Checkpoint | None) -> None:
        """`resumed` is a checkpoint from within this stage, whose optimiser state goes on."""
        self._run, self._stage = run, stage
        self._moments = resumed.take_moments() if resumed else {}
        self._scaler = resumed.fields["loss_scaler"] if resumed else {}
        self._keys: list[str] = []
        self._skips: list[Skip] = []
        self._unchecked: list[_Taken] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, PretrainingModule)
        module.parallelism.restore(module.network, module.adam, self._moments, self._scaler)
        self._moments.clear()
        self._meter = Meter(self._run.cluster, peak_flops(self._run.cluster.device, module.settings.precision))
        self._saved_at = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: ForwardPass[Any], _: int) -> None:
        assert isinstance(module, PretrainingModule)
        if not batch.index:
            module.choose_task()
        self._meter.pass_starts()
        self._keys += batch.keys
        self._skips += batch.skips

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: ForwardPass[Any], _: int
    ) -> None:
        assert isinstance(module, PretrainingModule)
        if batch.keys:  # A filler has none, nor has a rank that helps with another's group.
            work = module.network.total_work(batch.batch, module.weights)
            self._meter.add(len(batch.keys), work.tokens, work.flops or module.settings.execution.flops or 0)
        if batch.index == module.settings.plan.passes - 1:
            self._end_step(module)
            trainer.should_stop = self._run.stopped
        self._run.watchdog.feed()
        self._meter.pass_ends()

    def _end_step(self, module: PretrainingModule) -> None:
        run, state, recipe = self._run, self._run.state, self._run.recipe
        module.end_step()
        state.step += 1
        state.position += module.settings.plan.global_batch_size
        taken = _Taken(state.step, Readout(module.parallelism.gradient_norm()), module.step_losses, self._keys)
        self._keys = []

        minutes = recipe.checkpoint.minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        flags = run.cluster.sum(run.watchdog.signalled, overdue, run.writer.failed, len(self._skips))
        signalled, overdue, save_failed, any_skips = map(bool, flags)
        if save_failed:
            run.writer.wait()
        run.recent_skips.add(int(flags[-1]), module.settings.plan.global_batch_size)
        too_many_skips = run.recent_skips.exceed(recipe.trainer.max_skip_rate) and state.step < state.total_steps
        if any_skips:
            skips = [skip for some in run.cluster.gather(self._skips) for skip in some]
            state.skipped_records += len(skips)
            run.reporter.skipped_records(state.step, skips)
            self._skips = []

        def due(every: int | None) -> bool:
            return state.step == module.settings.steps.stop or (every is not None and state.step % every == 0)

        logs = due(recipe.trainer.log_every)
        validates = run.validation is not None and due(recipe.trainer.validate_every)
        saves = signalled or overdue or too_many_skips
        saves = saves or due(recipe.checkpoint.every) or due(recipe.checkpoint.keep_every)
        # A step's norm is read one step late, when the device has long had it, unless it is needed now.
        waiting = [] if logs or validates or saves else [taken]
        for earlier in self._unchecked if waiting else [*self._unchecked, taken]:
            self._check_finite(earlier)
        self._unchecked = waiting

        run.reporter.advance(state.step)
        if logs:
            self._log(module, taken)
        # A signalled job has only its grace period, and the checkpoint comes first.
        scores = self._validate(module) if validates and not signalled else {}
        if saves or (scores and recipe.checkpoint.keep_best):
            self._save(module, scores)
        run.stopped = signalled and state.step < state.total_steps
        if too_many_skips:
            raise TrainingError(
                f"{run.recent_skips} were bad, which is over trainer.max_skip_rate {recipe.trainer.max_skip_rate:g}. "
                f"The run stops and saves at step {state.step}. See skipped.jsonl, then mend the data or raise the rate"
            )

    def _check_finite(self, taken: _Taken) -> None:
        run = self._run
        if math.isfinite(taken.gradient_norm.item()):
            run.state.bad_steps = 0
            return
        ranks = run.cluster.gather((bool(taken.own_losses.isfinite().all()), taken.keys))
        culprits = [rank for rank, (finite, _) in enumerate(ranks) if not finite]
        reason = (
            f"the loss is not finite on rank {', '.join(map(str, culprits))}"
            if culprits
            else "the gradient is not finite"
        )
        run.reporter.skipped_step(
            taken.step, reason, [key for r in culprits or range(len(ranks)) for key in ranks[r][1]]
        )
        run.state.bad_steps += 1
        if run.state.bad_steps >= run.recipe.trainer.max_bad_steps:
            raise TrainingError(
                f"{run.state.bad_steps} steps in a row were not finite, up to step {taken.step}; none of them changed "
                "the weights. Look at their keys in skipped.jsonl, or continue with a lower learning rate"
            )

    def _log(self, module: PretrainingModule, taken: _Taken) -> None:
        run = self._run
        losses = dict(zip(module.weights, run.cluster.sum(*taken.own_losses.tolist()), strict=True))
        metrics = {
            "loss": sum(module.weights[name] * loss for name, loss in losses.items()),
            **{f"loss/{name}": loss for name, loss in losses.items()},
            "learning_rate": module.learning_rate,
            "gradient_norm": taken.gradient_norm.item(),
            "records": run.state.position,
            "skipped_records": run.state.skipped_records,
            **self._meter.read(),
        }
        run.reporter.training(run.state, self._stage, metrics)

    def _validate(self, module: PretrainingModule) -> dict[str, float]:
        run, started = self._run, time.perf_counter()
        assert run.validation is not None
        run.writer.wait()  # Loader workers are about to be forked, which is unsafe while a thread is writing.
        network = module.network
        if module.parallelism.sharded:
            # A whole copy lets each rank take any number of clips, where shards would need equal numbers of passes.
            whole = SavedModel(run.spec, module.parallelism.whole_weights(network), network.tokenizer)
            network = whole.build().to(run.cluster.device)
            for copy, part in zip(attending_parts(network), attending_parts(module.network), strict=True):
                copy.attention_kernel = part.attention_kernel  # The one that passed its check.
        result = run.validation.run(network.eval(), run.cluster, self._feeding_watchdog)
        module.network.train()
        run.scores = result.scores
        run.reporter.validation(run.state.step, result)
        self._meter.leave_out(time.perf_counter() - started)
        return result.scores

    def _feeding_watchdog(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self._run.watchdog.feed()
            yield item

    @torch.no_grad()
    def _save(self, module: PretrainingModule, scores: dict[str, float]) -> None:
        run = self._run
        fields = {
            "loop": asdict(run.state),
            "stage": self._stage,
            "loss_scaler": module.parallelism.loss_scaler(),
            "validation": scores,
            "merit": run.validation.task.merit(scores) if run.validation and scores else None,
            "model": run.spec.to_dict(),
            "run": run.identity,
        }
        run.writer.save(
            run.state.step,
            lambda: module.parallelism.snapshot(module.network, module.adam),
            fields,
            run.tokenizer.definition,
        )
        self._saved_at = time.monotonic()
