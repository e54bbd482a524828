"""Corruptions of the inputs of one sample, or of a whole batch at once. They run in loader workers."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from datamodules.core.lazy import lazy
from pipeline.layers.kernels.packing import ranges
from pipeline.tokenizer import TextTokenizer

T = TypeVar("T")

SEGMENT_ORDERS = tuple(itertools.permutations(range(3)))
"""The classes of sentence ordering, in lexicographic order."""
DRAWS_A_TOKEN = 3
"""What `mask_words` takes from its generator: whether a token is selected, what becomes of it, and its replacement."""
_MASKED_SHARE, _CHANGED_SHARE = 0.8, 0.9


@dataclass(frozen=True)
class MaskedText:
    """A text's ids with what `mask_words` gave for them."""

    ids: np.ndarray
    masked_ids: np.ndarray
    selected: np.ndarray


def mask_words(
    ids: np.ndarray, rate: float, tokenizer: TextTokenizer, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """BERT's corruption of all but the first and last token: the new ids, and which were selected."""
    selected = rng.random(len(ids)) < rate
    selected[0] = selected[-1] = False
    return corrupt_tokens(ids, selected, tokenizer.mask_id, range(tokenizer.size), rng), selected


def corrupt_tokens(
    ids: np.ndarray, selected: np.ndarray, mask_id: int, vocabulary: range, rng: np.random.Generator
) -> np.ndarray:
    """Of the selected tokens, 80% become `mask_id`, 10% a uniform draw from `vocabulary`, and 10% stay."""
    draws, changed = rng.random((2, len(ids))), ids.astype(np.int64)
    for place in selected.nonzero()[0].tolist():  # They are few, and a loop is quicker than six array operations.
        if (treat := draws.item(0, place)) < _MASKED_SHARE:
            changed[place] = mask_id
        elif treat < _CHANGED_SHARE:
            changed[place] = vocabulary[int(draws.item(1, place) * len(vocabulary))]
    return changed


def select_frames(frames: int, rate: float, rng: np.random.Generator, at_least_one: bool = False) -> np.ndarray:
    selected = rng.random(frames) < rate
    if at_least_one and not selected.any():
        selected[rng.integers(frames)] = True
    return selected


class Draws:
    """Uniform draws for many items, such as pairs, that corrupt them all in a few array operations.

    Each item has a stretch of `values` and uses it up from the front, as the function of the same name uses up a
    generator. So the results are the same bit for bit. Arrays go in and come out with the items end to end.
    """

    def __init__(self, values: np.ndarray, counts: np.ndarray) -> None:
        self._values, self._next = values, counts.cumsum() - counts

    def select_frames(self, lengths: np.ndarray, rates: float | np.ndarray) -> np.ndarray:
        """`rates` is one for all items, or an array with one for each."""
        places = ranges(self._next, lengths)
        self._next = self._next + lengths
        return self._values[places] < (rates.repeat(lengths) if isinstance(rates, np.ndarray) else rates)

    def mask_words(
        self, ids: np.ndarray, lengths: np.ndarray, rates: float | np.ndarray, tokenizer: TextTokenizer
    ) -> tuple[np.ndarray, np.ndarray]:
        selected, ends = self.select_frames(lengths, rates), lengths.cumsum()
        selected[ends - lengths] = selected[ends - 1] = False
        (rows,) = selected.nonzero()
        items = ends.searchsorted(rows, side="right")
        places = rows + (self._next + lengths - ends)[items]
        treat, other = self._values[places], (self._values[places + lengths[items]] * tokenizer.size).astype(np.int64)
        self._next = self._next + 2 * lengths
        changed = ids.astype(np.int64)
        unmasked = np.where(treat < _CHANGED_SHARE, other, changed[rows])
        changed[rows] = np.where(treat < _MASKED_SHARE, tokenizer.mask_id, unmasked)
        return changed, selected


def lengths_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(len, arrays), np.int64, len(arrays))


def unjoined(joined: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return np.split(joined, lengths.cumsum()[:-1])


def shuffle_frames(selected: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each slot, the frame now in it, once the selected ones are permuted. That is also the slot's label."""
    order = np.arange(len(selected))
    order[selected] = rng.permutation(order[selected])
    return order


def shuffle_sentence(tokens: int, rate: float, rng: np.random.Generator) -> tuple[np.ndarray, int | None]:
    """For each slot of `[CLS] words [SEP]`, the token now in it, and the class of the order of three segments.

    The class is None for a sentence that was not chosen, or has fewer than three words.
    """
    order = np.arange(tokens)
    if rng.random() >= rate or tokens < 5:
        return order, None
    segments = np.split(order[1:-1], np.sort(rng.choice(np.arange(1, tokens - 2), 2, replace=False)))
    label = int(rng.integers(len(SEGMENT_ORDERS)))
    return np.concatenate([order[:1], *(segments[number] for number in SEGMENT_ORDERS[label]), order[-1:]]), label


def draw_mismatch(rate: float, rng: np.random.Generator) -> float | None:
    """None for a sample that keeps its text, else a number with which `mismatched_texts` picks another."""
    replaced, pick = rng.random(2)
    return float(pick) if replaced < rate else None


def mismatched_texts(draws: Sequence[float | None], videos: Sequence[str], groups: int) -> np.ndarray:
    """For each sample, the one whose text it gets: itself, or one of another video in its group if there is one."""
    size, chosen = len(draws) // groups, np.arange(len(draws))
    for own, draw in enumerate(draws):
        if draw is None:
            continue
        first = own - own % size
        if others := [number for number in range(first, first + size) if videos[number] != videos[own]]:
            chosen[own] = others[int(draw * len(others))]
    return chosen


class Deferred(Sequence[T]):
    """A sample's items with the draws that will corrupt them. Collating applies those of a whole batch at once."""

    sentences: list[np.ndarray]
    """One for each item."""

    @abstractmethod
    def corrupted(self) -> list[T]: ...

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, number: Any) -> Any:
        return self._items[number]

    @property
    def is_untouched(self) -> bool:
        """Whoever has looked at its items may have changed them."""
        return "_items" not in vars(self)

    @lazy
    def _items(self) -> list[T]:
        return self.corrupted()
