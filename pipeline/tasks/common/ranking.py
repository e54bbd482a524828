"""Ranks, with one rule for ties.

Tied items count as if put in random order: a hit is its probability, and a rank its expected value. So a model with
constant output scores chance. A score that is not a number ranks last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

RECALL_AT = (1, 5, 10)
_TILE = 1024

Watch = Callable[[Iterable[Any]], Iterable[Any]]
"""Wraps a loop that can take long."""
Rows = Sequence[np.ndarray]
"""Embeddings, each its own array, so that a large set is never copied whole."""


class Standing(NamedTuple):
    """Where each query's best right item stands. Each field is `(queries,)`."""

    ahead: Tensor
    """Items that score higher."""
    tied: Tensor
    """Items that score the same, itself included."""
    right: Tensor
    """The right ones among those. Zero for a query that has no right item, and so never hits."""

    @classmethod
    def of(cls, scores: Tensor, right: Tensor) -> Standing:
        """From `(queries, items)` scores, and which of them are right."""
        scores = _ordered(scores)
        best = scores.masked_fill(~right, -torch.inf).amax(1, keepdim=True)
        return cls((scores > best).sum(1), (scores == best).sum(1), ((scores == best) & right).sum(1))

    @classmethod
    def by_chance(cls, items: Tensor | int, right: Tensor) -> Standing:
        return cls(torch.zeros_like(right), torch.zeros_like(right) + items, right)

    @classmethod
    def joined(cls, parts: Sequence[Standing]) -> Standing:
        return cls(*(torch.cat(field) for field in zip(*parts, strict=True)))

    def hits(self, k: int) -> Tensor:
        """The probability that a right item is among the first `k`."""
        tied, right = self.tied.double(), self.right.double()
        missed = torch.ones_like(tied)
        for drawn in range(k):
            is_wrong = (tied - right - drawn).clamp(min=0) / (tied - drawn).clamp(min=1)
            missed = torch.where(self.ahead + drawn < k, missed * is_wrong, missed)
        return (1 - missed) * (self.right > 0)

    def percent(self, k: int) -> float:
        return 100 * self.hits(k).mean().item()

    def ranks(self) -> Tensor:
        return self.ahead + (self.tied + 1).double() / (self.right + 1)

    def recalls(self, prefix: str = "") -> dict[str, float]:
        recalls = {f"{prefix}R@{k}": self.percent(k) for k in RECALL_AT}
        return recalls | {f"{prefix}MedR": float(np.median(self.ranks().numpy()))}


class Ranked(NamedTuple):
    of_clips: Standing
    """For each query."""
    of_queries: Standing
    """For each clip."""
    first_clip: Tensor

    @classmethod
    def by_scores(cls, scores: Tensor, clip_of: Tensor) -> Ranked:
        """From `(queries, clips)` scores and each query's right clip."""
        right = clip_of[:, None] == torch.arange(scores.shape[1])
        return cls(Standing.of(scores, right), Standing.of(scores.T, right.T), _ordered(scores).argmax(1))

    @classmethod
    def by_embeddings(
        cls, queries: Rows, clips: Rows, clip_of: Tensor, device: torch.device, watch: Watch = iter
    ) -> Ranked:
        """The same from dot products, of which it holds one tile at a time."""
        own = torch.empty(len(queries), device=device)  # Small results kept between the tiles would fragment the heap.
        matched = _tiles([clips[clip] for clip in clip_of.tolist()], device)
        for (rows, some), (_, theirs) in zip(_tiles(queries, device), matched, strict=True):
            own[rows] = _ordered((some * theirs).sum(1).float())
        clip_of = clip_of.to(device)
        best = own.new_full((len(clips),), -torch.inf).scatter_reduce(0, clip_of, own, "amax")
        by_query, by_clip = clip_of.new_zeros(2, len(queries)), clip_of.new_zeros(2, len(clips))
        top, first = torch.full_like(own, -torch.inf), torch.zeros_like(clip_of)
        for rows, columns, scores in watch(products(queries, clips, device)):
            # Its own score stands for a right pair, so that the pair ties with itself whatever the rounding.
            inside = ((clip_of[rows] >= columns.start) & (clip_of[rows] < columns.stop)).nonzero()[:, 0]
            scores[inside, clip_of[rows][inside] - columns.start] = own[rows][inside]
            for counts, bar, axis in ((by_query[:, rows], own[rows, None], 1), (by_clip[:, columns], best[columns], 0)):
                counts[0] += (scores > bar).sum(axis, dtype=torch.int32)
                counts[1] += (scores == bar).sum(axis, dtype=torch.int32)
            highest, place = scores.max(1)
            first[rows] = torch.where(highest > top[rows], place + columns.start, first[rows])
            top[rows] = torch.maximum(top[rows], highest)
        best_own = torch.bincount(clip_of[own == best[clip_of]], minlength=len(clips))
        (ahead, tied), (queries_ahead, queries_tied) = by_query.cpu(), by_clip.cpu()
        of_clips = Standing(ahead, tied, torch.ones_like(tied))
        return cls(of_clips, Standing(queries_ahead, queries_tied, best_own.cpu()), first.cpu())


def products(queries: Rows, items: Rows, device: torch.device) -> Iterator[tuple[slice, slice, Tensor]]:
    for rows, some in _tiles(queries, device):
        for columns, others in _tiles(items, device):
            # Doubles, then rounded, so that equal embeddings tie wherever they fall in the product's tiling.
            yield rows, columns, _ordered((some @ others.T).float())


def leaders(queries: Rows, items: Rows, k: int, device: torch.device, watch: Watch = iter) -> Tensor:
    """`(queries, k)`: the best items, and -1 in place of those that tie with an item beyond the first `k`."""
    top = torch.full((len(queries), k + 1), -torch.inf, device=device)
    numbers = torch.full(top.shape, -1, device=device)
    for rows, columns, scores in watch(products(queries, items, device)):
        new = torch.arange(columns.start, columns.stop, device=device).expand_as(scores)
        top[rows], kept = torch.cat([top[rows], scores], 1).topk(k + 1)
        numbers[rows] = torch.cat([numbers[rows], new], 1).gather(1, kept)
    return numbers.masked_fill(top <= top[:, -1:], -1)[:, :k].cpu()


def _tiles(rows: Rows, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    for first in range(0, len(rows), _TILE):
        part = slice(first, min(first + _TILE, len(rows)))
        yield part, torch.from_numpy(np.stack(rows[part])).to(device).double()


def _ordered(scores: Tensor) -> Tensor:
    return scores.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
