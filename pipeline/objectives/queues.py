"""Contrast against a queue of earlier keys."""

import torch
from torch import Tensor, nn

from pipeline.core import chance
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

    def push(self, keys: Tensor, videos: Tensor, wanted: Tensor | None = None) -> None:
        """Only the keys that the bool `wanted` marks. Their number stays on the device, so the host does not wait."""
        size, wanted = len(self.keys), torch.ones_like(videos, dtype=torch.bool) if wanted is None else wanted
        places, count = torch.arange(min(len(keys), size), device=keys.device), wanted.sum()
        newest = (~wanted).byte().argsort(stable=True).index_select(0, (count - size).clamp(min=0) + places)
        slots, filled = (self.cursor + places) % size, places < count
        for held, new, changed in ((self.keys, keys, filled[:, None]), (self.videos, videos, filled)):
            held.index_copy_(0, slots, new.index_select(0, newest).where(changed, held.index_select(0, slots)))
        self.cursor.add_(count.clamp(max=size)).remainder_(size)


def queue_nce(queries: Tensor, positives: Tensor, videos: Tensor, queue: Queue, temperature: float) -> Tensor:
    """`(queries,)`: each must pick its positive against the queue's keys from other videos than its own."""
    positive = (queries.float() * positives.float()).sum(1, keepdim=True)
    ignored = (queue.videos == _UNFILLED) | (queue.videos == videos[:, None])
    negatives = dot_products(queries, queue.keys).masked_fill(ignored, -torch.inf)
    logits = torch.cat([positive, negatives], 1) / temperature
    # Reversed, as the first of equal logits counts as the guess.
    chance.note(lambda: chance.Guesses.among(logits.flip(1), torch.full_like(videos, len(queue.keys)), False))
    return -logits.log_softmax(1)[:, 0]
