"""FlexAttention over flat tokens. Unlike the flash kernel, it serves segment and prefix masks too."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from pipeline.layers.kernels.masks import AttentionMask

BLOCK = 128


def flex(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
    # Uncompiled, it writes out all the scores. That serves only to check it on a CPU.
    kernel: Any = _compiled() if query.is_cuda and not torch.compiler.is_compiling() else flex_attention
    mixed = kernel(*(side.transpose(0, 1)[None] for side in (query, key, value)), block_mask=block_mask(mask))
    return mixed[0].transpose(0, 1)


def block_mask(mask: AttentionMask) -> BlockMask:
    """A block of queries meets only the blocks that hold keys of its own sequences, which the offsets give."""
    queries, keys = mask.queries, mask.keys
    visible = mask.visible[:, 0].expand(queries.sequences, queries.longest, keys.longest)
    firsts = torch.arange(0, queries.tokens, BLOCK, device=visible.device)
    lasts = (firsts + BLOCK - 1).clamp(max=queries.tokens - 1)
    lowest = keys.offsets[queries.sequence[firsts]] // BLOCK
    highest = (keys.offsets[queries.sequence[lasts] + 1] - 1) // BLOCK
    key_blocks = -(-keys.tokens // BLOCK)
    blocks = (lowest[:, None] + torch.arange(key_blocks, dtype=torch.int32, device=visible.device)) % key_blocks
    query_sequence, query_place, key_sequence, key_place = (
        queries.sequence,
        queries.position,
        keys.sequence,
        keys.position,
    )

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        sequence = query_sequence[query]
        return (sequence == key_sequence[key]) & visible[sequence, query_place[query], key_place[key]]

    return BlockMask.from_kv_blocks(
        (highest - lowest + 1)[None, None],
        blocks[None, None],
        BLOCK_SIZE=BLOCK,
        mask_mod=sees,
        seq_lengths=(queries.tokens, keys.tokens),
    )


@cache
def _compiled() -> Any:
    return torch.compile(flex_attention, dynamic=True)
