"""Corruptions of one sample's inputs. They run in loader workers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.tokenizer import TextTokenizer

SEGMENT_ORDERS = tuple(itertools.permutations(range(3)))
"""The classes of sentence ordering, in lexicographic order."""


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
        if (treat := draws.item(0, place)) < 0.9:
            changed[place] = mask_id if treat < 0.8 else vocabulary[int(draws.item(1, place) * len(vocabulary))]
    return changed


def select_frames(frames: int, rate: float, rng: np.random.Generator, at_least_one: bool = False) -> np.ndarray:
    selected = rng.random(frames) < rate
    if at_least_one and not selected.any():
        selected[rng.integers(frames)] = True
    return selected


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
        first = own - own % size
        others = [number for number in range(first, first + size) if videos[number] != videos[own]]
        if draw is not None and others:
            chosen[own] = others[int(draw * len(others))]
    return chosen
