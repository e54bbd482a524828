"""Quantiles of any number of values, in memory that grows only with how many are distinct."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate


def quantile(counts: Counter[float], share: float) -> float:
    """The lowest value that `share` of the counted values do not exceed."""
    values, wanted = sorted(counts), share * counts.total()
    ends = accumulate(counts[value] for value in values)
    return next(value for value, end in zip(values, ends, strict=True) if end >= wanted)


@dataclass(frozen=True)
class Spread:
    min: float
    median: float
    p95: float
    max: float


class Tally:
    """Keeps the extremes exactly, and the rest to four significant digits."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()
        self._least, self._most = math.inf, -math.inf

    def add(self, value: float, count: int = 1) -> None:
        self._counts[type(value)(float(f"{value:.4g}"))] += count
        self._least, self._most = min(self._least, value), max(self._most, value)

    def spread(self) -> Spread | None:
        if not self._counts:
            return None
        median, p95 = (min(max(quantile(self._counts, share), self._least), self._most) for share in (0.5, 0.95))
        return Spread(self._least, median, p95, self._most)
