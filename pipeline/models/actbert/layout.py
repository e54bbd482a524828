"""Where the three streams of each pair lie, and what each attends to in a tangled block.

The loader builds this. It uses only tensor operations whose sizes are known beforehand, so the pass of an added
objective can build it on the device without waiting for it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing


@dataclass(frozen=True)
class Stream:
    """One sequence for each pair."""

    rows: Tensor
    """For each token, its row among the states that were computed once for each text or clip."""
    own: AttentionMask
    key_rows: Tensor
    """The rows of `[its own keys; one extra key for each action]` that make up its keys in a tangled block."""
    tangled: AttentionMask
    from_actions: AttentionMask

    @property
    def firsts(self) -> Tensor:
        return self.own.queries.offsets[:-1].long()


@dataclass(frozen=True)
class Tangle:
    text: Stream
    actions: Stream
    regions: Stream

    @classmethod
    def of(cls, texts: Packing, actions: Packing, regions: Packing, text_of: Tensor, clip_of: Tensor) -> Tangle:
        """In the loader. Pair i joins text `text_of[i]` with the actions and regions of clip `clip_of[i]`."""
        sides = (texts, text_of), (actions, clip_of), (regions, clip_of)
        return cls.sized(*((items, members, int(items.lengths[members].sum())) for items, members in sides))

    @classmethod
    def sized(cls, *sides: tuple[Packing, Tensor, int]) -> Tangle:
        """From each stream's items, the item of each pair, and the number of tokens that those add up to."""
        paired = [
            Packing.on_device(items.lengths.index_select(0, members), n, items.longest) for items, members, n in sides
        ]
        actions, streams = paired[1], []
        for (items, members, _), own in zip(sides, paired, strict=True):
            rows = items.offsets.index_select(0, members.index_select(0, own.sequence)) + own.position
            keys = Packing.on_device(
                own.lengths + actions.lengths, own.tokens + actions.tokens, own.longest + actions.longest
            )
            beyond = keys.position - own.lengths.index_select(0, keys.sequence)
            key_rows = torch.where(
                beyond < 0,
                own.offsets.index_select(0, keys.sequence) + keys.position,
                own.tokens + actions.offsets.index_select(0, keys.sequence) + beyond,
            )
            streams.append(Stream(rows, _full(own, own), key_rows, _full(own, keys), _full(actions, own)))
        return cls(*streams)

    @property
    def streams(self) -> tuple[Stream, Stream, Stream]:
        return self.text, self.actions, self.regions


def one_token_each(sequences: int, device: torch.device) -> Packing:
    return Packing.on_device(torch.ones(sequences, dtype=torch.int32, device=device), sequences, 1)


def _full(queries: Packing, keys: Packing) -> AttentionMask:
    """`AttentionMask.full`, with the count of query and key pairs estimated from the mean lengths."""
    return AttentionMask(
        queries, keys, keys.real[:, None, None, :], "full", queries.tokens * keys.tokens // keys.sequences
    )
