"""The generator of each position, seeded for many positions at once.

Each equals `np.random.default_rng([seed, position])`, whose hash takes longer than all of a record's draws. NumPy keeps
that hash the same in every release, and here it runs over arrays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence

from datamodules.core.lazy import lazy

_POOL_WORDS, _STATE_WORDS, _WORD = 4, 8, 2**32
_FEWEST_TOGETHER = 6
_HALF, _KEPT_FACTOR, _MIXED_IN_FACTOR = (np.array(n, np.uint32) for n in (16, 0xCA01F9DD, 0x4973F715))


def _powers(first: int, factor: int, count: int) -> np.ndarray:
    return np.array([[first * factor**power % _WORD] for power in range(count + 1)], np.uint32)


_POOL_KEYS = _powers(0x43B0D7E5, 0x931E8875, _POOL_WORDS**2)
_STATE_KEYS = _powers(0x8B51F9DD, 0x58F38DED, _STATE_WORDS)
_OTHERS = [np.delete(np.arange(_POOL_WORDS), word) for word in range(_POOL_WORDS)]


def generators_at(seed: int, positions: Sequence[int]) -> list[Generator]:
    if len(positions) < _FEWEST_TOGETHER or not 0 <= seed < _WORD**2:
        return [np.random.default_rng([seed, position]) for position in positions]
    seed_words = [seed] if seed < _WORD else [seed % _WORD, seed // _WORD]
    pool = np.zeros((_POOL_WORDS, len(positions)), np.uint32)
    pool[: len(seed_words)] = [[word] for word in seed_words]
    pool[len(seed_words) : len(seed_words) + 2] = np.array(positions, "<u8").view("<u4").reshape(-1, 2).T
    pool = _hashed(pool, _POOL_KEYS[: _POOL_WORDS + 1])
    for word, others in enumerate(_OTHERS):
        first = _POOL_WORDS + word * len(others)
        mixed_in = _hashed(pool[word], _POOL_KEYS[first : first + len(others) + 1])
        pool[others] = _folded(_KEPT_FACTOR * pool[others] - _MIXED_IN_FACTOR * mixed_in)
    states = _hashed(np.concatenate([pool, pool]), _STATE_KEYS).T.astype("<u4", order="C").view("<u8")
    seeds = (_Hashed([seed, position], state) for position, state in zip(positions, states, strict=True))
    return [Generator(PCG64(one)) for one in seeds]  # type: ignore[arg-type]


def _hashed(words: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return _folded((words ^ keys[:-1]) * keys[1:])


def _folded(words: np.ndarray) -> np.ndarray:
    return words ^ (words >> _HALF)


class _Hashed(ISpawnableSeedSequence):
    """A SeedSequence that already knows the state which PCG64 asks for."""

    def __init__(self, entropy: list[int], state: np.ndarray) -> None:
        self.entropy, self._state = entropy, state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        if n_words == len(self._state) and dtype is np.uint64:
            return self._state
        return self._sequence.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    @lazy
    def _sequence(self) -> SeedSequence:
        return SeedSequence(self.entropy)
