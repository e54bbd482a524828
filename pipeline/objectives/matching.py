"""Losses for telling which text goes with which video."""

import torch
from torch import Tensor


def mil_nce(videos: Tensor, others: Tensor, present: Tensor | None = None) -> Tensor:
    """The original MIL-NCE, for `(pools, records, width)` videos with `(pools, records, candidates, width)` others.

    A video must pick any of its candidates, against all candidates and against its own paired with every video.
    Positives count twice among those, so the floor is ln 2. `present` is bool `(pools, records, candidates)`: an
    absent candidate is no negative, and a video without any is no anchor but stays a negative.
    """
    with torch.autocast(videos.device.type, enabled=False):
        scores = torch.einsum("giw,gjkw->gijk", videos.float(), others.float())
    present = torch.ones_like(scores[:, 0], dtype=torch.bool) if present is None else present
    # Finite, because a log-sum-exp of nothing but minus infinity has a gradient that is not a number.
    scores = scores.masked_fill(~present[:, None], torch.finfo(scores.dtype).min)
    candidates = torch.cat([scores, scores.transpose(1, 2)], 2).flatten(2).logsumexp(2)
    positives = scores.diagonal(dim1=1, dim2=2).logsumexp(1)
    anchors = present.any(2)
    return torch.where(anchors, candidates - positives, 0).sum(1) / anchors.sum(1).clamp(min=1)


def bag_mil_nce(texts: Tensor, videos: Tensor) -> Tensor:
    """UniVL's MIL-NCE for `(groups, bags, pairs, width)` embeddings.

    A bag's middle clip must pick any of the bag's captions, against all other captions and against the bag's
    middle caption paired with each clip outside the bag.
    """
    _, bags, pairs, _ = texts.shape
    middle = pairs // 2
    with torch.autocast(texts.device.type, enabled=False):
        texts, videos = texts.float(), videos.float()
        clip_to_captions = torch.einsum("gaw,gbpw->gabp", videos[:, :, middle], texts)
        caption_to_clips = torch.einsum("gaw,gbpw->gabp", texts[:, :, middle], videos)
    own_bag = torch.eye(bags, dtype=torch.bool, device=texts.device)[:, :, None]
    candidates = torch.cat([clip_to_captions, caption_to_clips.masked_fill(own_bag, -torch.inf)], 2).flatten(2)
    positives = clip_to_captions.diagonal(dim1=1, dim2=2)
    return (candidates.logsumexp(2) - positives.logsumexp(1)).mean(1)


def diagonal_cross_entropy(scores: Tensor) -> Tensor:
    """Each row of `(groups, n, n)` scores must pick the column of its own number."""
    return -scores.float().log_softmax(2).diagonal(dim1=1, dim2=2).mean(1)
