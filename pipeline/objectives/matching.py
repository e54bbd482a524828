"""Losses for telling which text goes with which video."""

import torch
from torch import Tensor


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
