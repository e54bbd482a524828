"""Contrast against a queue of earlier keys."""

import torch
from torch import Tensor, nn

from pipeline.objectives.completion import dot_products

_UNFILLED = -1


class Queue(nn.Module):
    """First in, first out. Each key is stored with the number of its video."""

    keys: Tensor
    videos: Tensor
    cursor: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(size, width))
        self.register_buffer("videos", torch.full((size,), _UNFILLED))
        self.register_buffer("cursor", torch.zeros(1, dtype=torch.int64))

    def push(self, keys: Tensor, videos: Tensor) -> None:
        size = len(self.keys)
        keys, videos = keys[-size:], videos[-size:]
        slots = (self.cursor + torch.arange(len(keys), device=keys.device)) % size
        self.keys[slots], self.videos[slots] = keys, videos
        self.cursor.add_(len(keys)).remainder_(size)


def queue_nce(queries: Tensor, positives: Tensor, videos: Tensor, queue: Queue, temperature: float) -> Tensor:
    """`(queries,)`: each must pick its positive against the queue's keys from other videos than its own."""
    positive = (queries.float() * positives.float()).sum(1, keepdim=True)
    ignored = (queue.videos == _UNFILLED) | (queue.videos == videos[:, None])
    negatives = dot_products(queries, queue.keys).masked_fill(ignored, -torch.inf)
    return -(torch.cat([positive, negatives], 1) / temperature).log_softmax(1)[:, 0]
