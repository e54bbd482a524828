"""Throughput between two logged steps."""

from __future__ import annotations

import time
from statistics import median_low
from typing import Any

from lightning.pytorch import Trainer

from pipeline.core.devices import peak_flops
from pipeline.distributed.cluster import Cluster
from pipeline.training.callbacks.base import StepCallback
from pipeline.training.lightning_module import VideoTextModule


class Throughput(StepCallback):
    """Logs records and tokens a second, MFU, the wait for data and the slowest rank, every `log_every_n_steps`."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._meter = meter = Meter(module.cluster, peak_flops(module.cluster.device, module.settings.precision))
        self._hook = module.network.register_forward_hook(lambda *_: meter.forward_ends())
        self._latest: tuple[int, dict[str, float]] = (module.state.step, {})

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        loader: Any = trainer.train_dataloader
        self._meter.micro_batch_starts(*loader.last_fetch)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch.keys:  # A filler has none, nor has a rank that helps with another's group.
            work = module.network.total_work(batch.batch, module.weights)
            self._meter.add(len(batch.keys), work.tokens, work.flops or module.settings.execution.flops or 0)
        if module.is_between_steps and (every := vars(trainer)["log_every_n_steps"]) and module.is_due(every):
            module.report({name: float(figure) for name, figure in self.figures(module).items()})

    def figures(self, module: VideoTextModule) -> dict[str, float]:
        """From the last step for which they were asked up to this one. Every rank must ask."""
        if self._latest[0] != module.state.step:
            _ = module.last_step.gradient_norm  # The step has taken until the device has finished it.
            self._latest = module.state.step, self._meter.read()
        return self._latest[1]

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        self._validating_since = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._meter.leave_out(time.perf_counter() - self._validating_since)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._hook.remove()


class Meter:
    def __init__(self, cluster: Cluster, peak_flops: float) -> None:
        self._cluster, self._peak_flops = cluster, peak_flops
        self._asked, self._is_before_forward = 0.0, False
        self._restart()

    def micro_batch_starts(self, asked: float, arrived: float) -> None:
        self._waited += arrived - asked
        self._asked, self._is_before_forward = asked, True

    def forward_ends(self) -> None:
        """Up to here a rank has seldom waited for another, so this time tells the ranks apart."""
        if self._is_before_forward:
            self._own += time.perf_counter() - self._asked
        self._is_before_forward = False

    def add(self, records: int, tokens: int, flops: int) -> None:
        self._records += records
        self._tokens += tokens
        self._flops += flops

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def read(self) -> dict[str, float]:
        """Rates for the whole cluster since the last reading. Every rank must call it."""
        seconds, ranks = time.perf_counter() - self._since, self._cluster.world_size
        own = [self._own if rank == self._cluster.rank else 0 for rank in range(ranks)]
        records, tokens, flops, waited, *own = self._cluster.sum(
            self._records, self._tokens, self._flops, self._waited, *own
        )
        self._restart()
        slowest = {"slowest_rank": own.index(max(own)), "slowest_rank_lag": (max(own) - median_low(own)) / seconds}
        return {
            "samples_per_second": records / seconds,
            "tokens_per_second": tokens / seconds,
            **({"mfu": flops / (seconds * ranks * self._peak_flops)} if flops else {}),
            **({"flops_per_record": flops / records} if flops else {}),
            "data_wait_seconds": waited / ranks,
            "data_wait_share": waited / (ranks * seconds),
            **(slowest if ranks > 1 else {}),
        }

    def _restart(self) -> None:
        self._since = time.perf_counter()
        self._records = self._tokens = self._flops = 0
        self._waited = self._own = 0.0
