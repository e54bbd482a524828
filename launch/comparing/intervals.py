"""Means over seeds with their 95% intervals, and whether one is beyond another."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

_STUDENT_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 19: 2.093}
"""Two-sided, by degrees of freedom. A number that is not listed takes the next lower, which widens the interval."""


class Interval(NamedTuple):
    mean: float
    half_width: float | None
    """None for a single seed."""

    @classmethod
    def of(cls, values: Sequence[float], is_exact: bool = False) -> "Interval":
        """`is_exact` says that no seed could change the value."""
        if is_exact or len(values) < 2:
            return cls(statistics.mean(values), 0.0 if is_exact else None)
        quantile = _STUDENT_T[max(degrees for degrees in _STUDENT_T if degrees < len(values))]
        return cls(statistics.mean(values), quantile * statistics.stdev(values) / len(values) ** 0.5)

    def verdict(self, control: "Interval") -> str:
        """A difference counts only if the two intervals do not overlap."""
        if self.half_width is None or control.half_width is None:
            return "needs more seeds"
        if abs(self.mean - control.mean) <= self.half_width + control.half_width:
            return "within the intervals"
        return "higher" if self.mean > control.mean else "lower"

    def text(self, digits: int) -> str:
        return f"{self.mean:.{digits}f}" + (f" ± {self.half_width:.{digits}f}" if self.half_width else "")
