"""Throughput between two logged steps."""

import time

from pipeline.training.cluster import Cluster


class Meter:
    def __init__(self, cluster: Cluster, peak_flops: float) -> None:
        self._cluster, self._peak_flops = cluster, peak_flops
        self._restart()

    def pass_starts(self) -> None:
        self._waited += time.perf_counter() - self._idle_since

    def add(self, records: int, tokens: int, flops: int) -> None:
        self._records += records
        self._tokens += tokens
        self._flops += flops

    def pass_ends(self) -> None:
        self._idle_since = time.perf_counter()

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def read(self) -> dict[str, float]:
        """Rates for the whole cluster since the last reading. Every rank must call it."""
        seconds, ranks = time.perf_counter() - self._since, self._cluster.world_size
        records, tokens, flops, waited = self._cluster.sum(self._records, self._tokens, self._flops, self._waited)
        self._restart()
        return {
            "samples_per_second": records / seconds,
            "tokens_per_second": tokens / seconds,
            **({"mfu": flops / (seconds * ranks * self._peak_flops)} if flops else {}),
            **({"flops_per_record": flops / records} if flops else {}),
            "data_wait_seconds": waited / ranks,
            "data_wait_share": waited / (ranks * seconds),
        }

    def _restart(self) -> None:
        self._since = self._idle_since = time.perf_counter()
        self._records = self._tokens = self._flops = 0
        self._waited = 0.0
