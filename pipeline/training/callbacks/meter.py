"""Throughput between two logged steps."""

import time
from statistics import median_low

from pipeline.distributed.cluster import Cluster


class Meter:
    def __init__(self, cluster: Cluster, peak_flops: float) -> None:
        self._cluster, self._peak_flops = cluster, peak_flops
        self._is_before_forward = False
        self._restart()

    def micro_batch_starts(self) -> None:
        self._waited += time.perf_counter() - self._idle_since
        self._is_before_forward = True

    def forward_ends(self) -> None:
        """Up to here a rank has seldom waited for another, so this time tells the ranks apart."""
        if self._is_before_forward:
            self._own += time.perf_counter() - self._idle_since
        self._is_before_forward = False

    def add(self, records: int, tokens: int, flops: int) -> None:
        self._records += records
        self._tokens += tokens
        self._flops += flops

    def micro_batch_ends(self) -> None:
        self._idle_since = time.perf_counter()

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
        self._since = self._idle_since = time.perf_counter()
        self._records = self._tokens = self._flops = 0
        self._waited = self._own = 0.0
