"""The callback that acts between steps: it counts, logs, validates, saves and stops, alike on every rank."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from datamodules.datamodule import MicroBatch, Skip
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.core.devices import Readout, peak_flops
from pipeline.distributed.cluster import outlast_suspension
from pipeline.jobs.run import Run
from pipeline.layers.kernels.attention import attending_parts
from pipeline.models.common.saved_model import SavedModel
from pipeline.runs.state import TrainingError
from pipeline.training.callbacks.divergence import Divergence, HealthCheck
from pipeline.training.callbacks.meter import Meter
from pipeline.training.lightning_module import VideoTextModule

T = TypeVar("T")


class _Taken(NamedTuple):
    """A step whose figures may still be on their way from the device."""

    step: int
    position: int
    kind: str
    weights: dict[str, float]
    figures: Readout
    keys: list[str]

    @property
    def gradient_norm(self) -> Tensor:
        return self.figures[0]

    @property
    def own_losses(self) -> Tensor:
        return self.figures[1]

    def own_loss(self) -> float:
        """This rank's part of the step's loss."""
        return sum(w * loss for w, loss in zip(self.weights.values(), self.own_losses.tolist(), strict=True))


class Supervisor(Callback):
    def __init__(self, run: Run, stage: str, resumed: Checkpoint | None) -> None:
        """`resumed` is a checkpoint from within this stage, whose optimiser state goes on."""
        self._run, self._stage = run, stage
        self._moments = resumed.take_moments() if resumed else {}
        self._scaler = resumed.fields["loss_scaler"] if resumed else {}
        self._keys: list[str] = []
        self._skips: list[Skip] = []
        self._unchecked: _Taken | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, VideoTextModule)
        run, precision = self._run, module.settings.precision
        outlast_suspension()  # Also the groups that the strategy has just made.
        module.parallelism.restore(module.network, module.adam, self._moments, self._scaler)
        self._moments.clear()
        self._health = HealthCheck(run.state, run.recipe.trainer, scales_loss=precision == "fp16")
        self._meter = meter = Meter(run.cluster, peak_flops(run.cluster.device, precision))
        module.network.register_forward_hook(lambda *_: meter.forward_ends())
        self._saved_at, self._owes_save = time.monotonic(), False
        run.watchdog.feed()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: MicroBatch[Any], _: int) -> None:
        assert isinstance(module, VideoTextModule)
        if not batch.index:
            module.choose_task()
        self._run.watchdog.has_trained = True
        self._meter.micro_batch_starts()
        self._keys += batch.keys
        self._skips += batch.skips

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: MicroBatch[Any], _: int
    ) -> None:
        assert isinstance(module, VideoTextModule)
        if batch.keys:  # A filler has none, nor has a rank that helps with another's group.
            work = module.network.total_work(batch.batch, module.weights)
            self._meter.add(len(batch.keys), work.tokens, work.flops or module.settings.execution.flops or 0)
        if batch.index == module.settings.plan.micro_batches - 1:
            trainer.should_stop = not self._end_step(module)
        self._run.watchdog.feed()
        self._meter.micro_batch_ends()

    def _end_step(self, module: VideoTextModule) -> bool:
        """Whether this fit goes on."""
        run, state, recipe = self._run, self._run.state, self._run.recipe
        taken, (earlier, self._unchecked) = self._count(module), (self._unchecked, None)
        minutes = recipe.checkpoint.minutes
        overdue = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        # A step's figures are read one step late, when the device has long had them, unless they are needed now.
        *flags, skips, earlier_loss = run.cluster.sum(
            run.watchdog.signalled, overdue, run.writer.failed, len(self._skips), earlier.own_loss() if earlier else 0
        )
        signalled, overdue, save_failed = map(bool, flags)
        if save_failed:
            run.writer.wait()
        too_many_skips = self._count_skips(int(skips), module.settings.plan.global_batch_size)
        if earlier and self._has_diverged(earlier, earlier_loss, ends_stage=False):
            return False

        ends_stage = state.step == module.settings.steps.stop

        def due(every: int | None) -> bool:
            return ends_stage or (every is not None and state.step % every == 0)

        logs = due(recipe.trainer.log_every)
        validates = run.validation is not None and due(recipe.trainer.validate_every)
        skips_ahead = any(rollback["skip_after"] == state.step for rollback in state.rollbacks)
        must_save = signalled or too_many_skips or skips_ahead or due(recipe.checkpoint.keep_every)
        saves = must_save or overdue or self._owes_save or due(recipe.checkpoint.every)
        if not (logs or validates or saves):
            self._unchecked = taken
        elif self._has_diverged(taken, run.cluster.sum(taken.own_loss())[0], ends_stage):
            return False

        run.reporter.advance(state.step)
        if logs:
            self._log(module, taken)
        if (saves or validates) and not must_save and run.cluster.sum(run.writer.is_held_up())[0]:
            self._owes_save, saves, validates = saves, False, False  # Training goes on while the last save waits.
        # The loader starts again at the new position, from the checkpoint.
        reloads = skips_ahead and state.skip_records()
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
        return not (run.stopped or reloads)

    def _count(self, module: VideoTextModule) -> _Taken:
        state, keys, self._keys = self._run.state, self._keys, []
        module.end_step()
        state.step += 1
        state.position += module.settings.plan.global_batch_size
        kind = f"{self._stage}/{'+'.join(module.weights)}/{module.network.loss_phase}"
        figures = Readout(module.parallelism.gradient_norm(), module.step_losses)
        return _Taken(state.step, state.position, kind, module.weights, figures, keys)

    def _count_skips(self, count: int, batch_size: int) -> bool:
        """Whether there have been too many."""
        run, state = self._run, self._run.state
        run.recent_skips.add(count, batch_size)
        if count:
            skips = [skip for some in run.cluster.gather(self._skips) for skip in some]
            state.skipped_records += len(skips)
            run.reporter.skipped_records(state.step, skips)
            self._skips = []
        return run.recent_skips.exceed(run.recipe.trainer.max_skip_rate) and state.step < state.total_steps

    def _has_diverged(self, taken: _Taken, loss: float, ends_stage: bool) -> bool:
        run, norm = self._run, taken.gradient_norm.item()
        if not math.isfinite(norm):
            self._report_skipped(taken)
        if reason := self._health.judge(taken.step, taken.kind, loss, norm, ends_stage):
            run.divergence = Divergence(reason, taken.step, taken.position)
        return reason is not None

    def _report_skipped(self, taken: _Taken) -> None:
        run = self._run
        ranks = run.cluster.gather((math.isfinite(taken.own_loss()), taken.keys))
        culprits = [rank for rank, (finite, _) in enumerate(ranks) if not finite]
        reason = (
            f"the loss is not finite on rank {', '.join(map(str, culprits))}"
            if culprits
            else "the gradient is not finite"
        )
        run.reporter.skipped_step(
            taken.step, reason, [key for r in culprits or range(len(ranks)) for key in ranks[r][1]]
        )
        run.state.skipped_steps += 1

    def _log(self, module: VideoTextModule, taken: _Taken) -> None:
        run = self._run
        losses = dict(zip(module.weights, run.cluster.sum(*taken.own_losses.tolist()), strict=True))
        metrics = {
            "loss": sum(module.weights[name] * loss for name, loss in losses.items()),
            **{f"loss/{name}": loss for name, loss in losses.items()},
            "learning_rate": module.learning_rate,
            "gradient_norm": taken.gradient_norm.item(),
            "records": run.state.position,
            "skipped_records": run.state.skipped_records,
            "skipped_steps": run.state.skipped_steps,
            **self._meter.read(),
        }
        run.reporter.training(run.state, self._stage, metrics)

    def _validate(self, module: VideoTextModule) -> dict[str, float]:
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
    def _save(self, module: VideoTextModule, scores: dict[str, float]) -> None:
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
        self._saved_at, self._owes_save = time.monotonic(), False
