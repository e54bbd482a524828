"""Several datasets by weight, as a pure function of position like one dataset's order.

A fixed cycle of slots says whose turn each position is. Each dataset goes through epochs of its own at its own pace.
"""

from collections.abc import Sequence

import numpy as np

from datamodules.core.errors import UserError
from datamodules.shards.ordering.order import Place, RecordOrder

# Changing this, or how slots are laid out, changes the order of every run that is being continued.
CYCLE = 100_000
_SEED_STRIDE = 2**40
_GOLDEN_RATIO = 0.6180339887498949


def slots_for(weights: Sequence[float]) -> np.ndarray:
    """How many positions of each cycle each dataset gets."""
    shares = np.array(weights) / max(weights)
    slots = np.diff(np.round(np.cumsum([0, *shares]) / shares.sum() * CYCLE)).astype(np.int64)
    if not slots.all():
        raise UserError(
            f"the weight {weights[slots.argmin()]:g} is under 1 in {CYCLE:,}; raise it or leave that set out"
        )
    return slots


class MixedOrder:
    def __init__(self, counts: Sequence[np.ndarray], weights: Sequence[float], seed: int) -> None:
        self._orders = [RecordOrder(some, seed + number * _SEED_STRIDE) for number, some in enumerate(counts)]
        self._first_shards = np.cumsum([0, *map(len, counts)]).tolist()
        self._slots = slots_for(weights)
        turns = np.concatenate([np.arange(count) for count in self._slots])
        datasets = np.repeat(np.arange(len(counts)), self._slots)
        # Each dataset's turns are evenly spaced, so every batch is as near to the weights as its size allows.
        cycle = np.argsort((turns + 0.5) / self._slots[datasets], kind="stable")
        self._datasets, self._turns = datasets[cycle], turns[cycle]

    def lane_of(self, positions: np.ndarray) -> np.ndarray:
        """Each dataset's lanes are stretched over 0 to 1, so that every rank gets some of each."""
        datasets, own = self._split(positions)
        places = np.empty(len(positions))
        for number, order in enumerate(self._orders):
            some = own[datasets == number]
            places[datasets == number] = (order.lane_of(some) + some // order.lanes * _GOLDEN_RATIO % 1) / order.lanes
        return places

    def locate(self, position: int) -> Place:
        dataset, own = map(int, self._split(position))
        return self._among_all(dataset, self._orders[dataset].locate(own))

    def substitute(self, position: int, attempt: int) -> Place:
        dataset, own = map(int, self._split(position))
        return self._among_all(dataset, self._orders[dataset].substitute(own, attempt))

    def upcoming(self, position: int) -> Place:
        dataset, own = map(int, self._split(position))
        return self._among_all(dataset, self._orders[dataset].upcoming(own))

    def _split(self, positions: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Each position's dataset, and how many positions that dataset has had before."""
        datasets = self._datasets[positions % CYCLE]
        return datasets, positions // CYCLE * self._slots[datasets] + self._turns[positions % CYCLE]

    def _among_all(self, dataset: int, place: Place) -> Place:
        return place._replace(shard=self._first_shards[dataset] + place.shard)
