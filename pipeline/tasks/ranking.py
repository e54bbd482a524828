"""Recall and median rank, with one rule for ties."""

from collections.abc import Iterable

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**24
RECALL_AT = (1, 5, 10)


def ranking_scores(queries: Tensor, items: Tensor, right_item: Tensor) -> dict[str, float]:
    """Rank `(items, width)` by their dot product with each of `(queries, width)`.

    Tied items count as if put in random order: recall is its expected value, and the rank the mean over the tie. So
    a model with constant output scores chance. A score that is not a number ranks last.
    """
    chunk = max(1, _SCORES_AT_ONCE // len(items))
    # Doubles, then rounded, so that equal embeddings tie wherever they fall in the product's tiling.
    scores = ((some.double() @ items.double().T).float() for some in queries.split(chunk))
    return ranks_of(zip(scores, right_item.split(chunk), strict=True))


def ranks_of(chunks: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """The same, from `(queries, items)` scores that each come with their queries' right items."""
    ahead, tied = [], []
    for chunk, right in chunks:
        scores = chunk.nan_to_num(nan=-torch.inf)
        own = scores.gather(1, right[:, None])
        ahead.append((scores > own).sum(1))
        tied.append((scores == own).sum(1))
    before, ties = torch.cat(ahead).double(), torch.cat(tied).double()
    recalls = {f"R@{k}": 100 * ((k - before) / ties).clamp(0, 1).mean().item() for k in RECALL_AT}
    ranks = (before + (ties + 1) / 2).sort().values
    return recalls | {"MedR": (ranks[(len(ranks) - 1) // 2] + ranks[len(ranks) // 2]).item() / 2}


def chance_scores(items: int) -> dict[str, float]:
    return {f"R@{k}": 100 * min(1, k / items) for k in RECALL_AT} | {"MedR": (items + 1) / 2}
