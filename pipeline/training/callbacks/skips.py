"""The share of bad records among the latest, so that a week of good data cannot hide a store that has gone bad."""

from collections import deque

_WINDOW_RECORDS = 1000
_FEWEST_RECORDS = 100
"""In fewer, a few bad ones could be chance."""


class RecentSkips:
    def __init__(self) -> None:
        self._steps: deque[tuple[int, int]] = deque()
        self._bad = self._tried = 0

    def add(self, bad: int, good: int) -> None:
        """One step's records."""
        self._steps.append((bad, bad + good))
        self._bad, self._tried = self._bad + bad, self._tried + bad + good
        while self._tried - self._steps[0][1] >= _WINDOW_RECORDS:
            bad, tried = self._steps.popleft()
            self._bad, self._tried = self._bad - bad, self._tried - tried

    def exceed(self, rate: float) -> bool:
        return self._bad > rate * max(self._tried, _FEWEST_RECORDS)

    def __str__(self) -> str:
        return f"{self._bad} of the last {self._tried} records"
