"""HERO's global matching: a query's best frame scores a video, and two hinges rank those scores."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core import chance
from pipeline.objectives.completion import dot_products


class HardNegatives(NamedTuple):
    """Each anchor's `number` highest-scoring negatives get `weight`, and its others `easy_weight`."""

    number: int
    weight: float
    easy_weight: float


def best_frame_cosine(queries: Tensor, frames: Tensor) -> Tensor:
    """fp32 `(..., queries, videos)` from `(..., queries, width)` and `(..., videos, frames, width)`.

    Every frame counts, so a short video must fill its slots with copies of its own.
    """
    queries, slots = (F.normalize(side.float(), dim=-1, eps=1e-5) for side in (queries, frames.flatten(-3, -2)))
    # Unlike `amax`, `max` keeps only its indices for the backward pass, and not every frame's cosine.
    return dot_products(queries, slots).unflatten(-1, frames.shape[-3:-1]).max(-1).values


def ranking_hinges(
    scores: Tensor, has_queries: Tensor, margin: float, hard: HardNegatives | None = None
) -> tuple[Tensor, Tensor]:
    """`(pools,)` L_V and L_Q: a matched pair must beat other videos, and other videos' queries, by the margin.

    `scores` is `(pools, videos, queries of each, videos)`. `has_queries` is bool `(pools, videos)`: a video without
    any is no anchor and lends no query, but stays a negative.
    """
    lead = (margin - scores.diagonal(dim1=1, dim2=3).mT)[..., None]
    other = has_queries[:, :, None] & ~torch.eye(scores.shape[1], dtype=torch.bool, device=scores.device)
    rival_queries = scores.flatten(1, 2).mT[:, :, None]
    other_query = (other & has_queries[:, None, :]).repeat_interleave(scores.shape[2], 2)
    return _mean_hinge(lead + scores, other, margin, hard), _mean_hinge(lead + rival_queries, other_query, margin, hard)


def _mean_hinge(excess: Tensor, negative: Tensor, margin: float, hard: HardNegatives | None) -> Tensor:
    """`excess` is `(pools, videos, queries, candidates)`, and `negative` bool `(pools, videos, candidates)`."""
    rivals = negative.sum(2, keepdim=True).expand(excess.shape[:3])
    pairs = rivals.sum((1, 2)).clamp(min=1)

    def guesses() -> chance.Guesses:
        """Each anchor counts as many times as it has negatives, as it does in the loss."""
        tied = _totals(torch.full_like(excess, margin), negative, hard)
        right = ((excess < margin) | ~negative[:, :, None]).all(3)
        return chance.Guesses(tied, right, 1 / (rivals + 1.0), weight=rivals)

    chance.note(guesses)
    return chance.averaged(_totals(excess, negative, hard), lambda totals: totals.sum((1, 2)) / pairs)


def _totals(excess: Tensor, negative: Tensor, hard: HardNegatives | None) -> Tensor:
    hinges = torch.where(negative[:, :, None], excess.relu(), 0)
    totals = hinges.sum(3)
    if hard is not None:
        # A hinge grows with its negative's score, so the largest hinges are those of the hardest negatives.
        hardest = hinges.topk(min(hard.number, hinges.shape[3]), 3).values.sum(3)
        totals = hard.easy_weight * totals + (hard.weight - hard.easy_weight) * hardest
    return totals
