"""Lengthening sequences that are already on the device, without waiting on it for a shape."""

import torch
from torch import Tensor

from pipeline.layers.joining import Joint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.transformer import Subset


def append_rows(rows: Tensor, lengths: Tensor, longest: int, extra: Tensor) -> Joint:
    """Sequences of these `lengths`, none above `longest`, each followed by its line of `extra` `(sequences, count)`.

    `rows` and `extra` are rows of the embedded parts. The result's two parts are the old tokens and the new ones. Its
    mask's count of pairs, which serves only for FLOPs, is that of sequences of the mean length.
    """
    (sequences, count), old = extra.shape, len(rows)
    tokens, lengths = old + extra.numel(), lengths.long()
    packing = Packing.on_device(lengths + count, tokens, longest + count)
    starts, ends = packing.offsets[:-1].long(), packing.offsets[1:].long()
    old_places = _count(old, rows) + count * torch.repeat_interleave(lengths, output_size=old)
    new_places = (ends[:, None] - count + _count(count, rows)).flatten()
    joined = rows.new_empty(tokens).index_copy_(0, old_places, rows).index_copy_(0, new_places, extra.flatten())
    visible = packing.real[:, None, None, :]
    firsts = AttentionMask(Packing.on_device(torch.ones_like(lengths), sequences, 1), packing, visible, "full", tokens)
    mask = AttentionMask(packing, packing, visible, "full", tokens**2 // sequences)
    return Joint(joined, mask, (old_places, new_places), Subset(starts, firsts))


def _count(stop: int, beside: Tensor) -> Tensor:
    return torch.arange(stop, device=beside.device)
