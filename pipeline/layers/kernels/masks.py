"""Which keys each query of a packed batch may see."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from datamodules.core.renaming import alias_of, former_keywords
from pipeline.layers.kernels.packing import Packing

Kind = Literal["full", "causal", "custom"]


@dataclass(frozen=True)
class AttentionMask:
    """Which keys each query sees. Sequence i of the queries attends to sequence i of the keys."""

    queries: Packing
    keys: Packing
    visible: Tensor
    """bool, broadcasting to `(sequences, 1, longest query, longest key)`."""
    kind: Kind
    pairs: int
    """Query and key pairs among real tokens, for counting FLOPs."""

    @classmethod
    def full(cls, queries: Packing, keys: Packing | None = None) -> AttentionMask:
        keys = keys or queries
        ours, theirs = queries.host_offsets, keys.host_offsets
        if ours is None or theirs is None:
            pairs = int((queries.lengths * keys.lengths).sum())
        else:  # NumPy is several times quicker on such small arrays.
            pairs = int(np.matmul(ours[1:] - ours[:-1], theirs[1:] - theirs[:-1], dtype=np.int64))
        return cls(queries, keys, keys.real.view(keys.sequences, 1, 1, keys.longest), "full", pairs)

    @classmethod
    def causal(cls, tokens: Packing, prefix_lengths: Tensor | None = None) -> AttentionMask:
        """A token sees itself, earlier tokens, and the first `prefix_lengths[i]` tokens of its sequence."""
        if prefix_lengths is None and tokens.host_offsets is not None and tokens.real.is_cpu:
            lengths = np.diff(tokens.host_offsets).astype(np.int64)
            mask = np.tri(tokens.longest, dtype=bool) | ~tokens.real.numpy()[:, None, :, None]
            return cls(tokens, tokens, torch.from_numpy(mask), "causal", int(lengths @ (lengths + 1)) // 2)
        slots = torch.arange(tokens.longest)
        visible = (slots[None, :] <= slots[:, None])[None]
        if prefix_lengths is not None:
            visible = visible | (slots < prefix_lengths[:, None])[:, None, :]
        return cls._masked(tokens, visible, "causal" if prefix_lengths is None else "custom")

    @classmethod
    def segmented(cls, tokens: Packing, segments: Tensor) -> AttentionMask:
        """A token sees the tokens of its sequence that have its number in `segments`, which is `(tokens,)`."""
        padded = tokens.pad(segments)
        return cls._masked(tokens, padded[:, :, None] == padded[:, None, :], "custom")

    @classmethod
    def on_device(cls, queries: Packing, keys: Packing, kind: Kind) -> AttentionMask:
        """A full or causal mask that reads no value, and so counts no pairs."""
        visible = keys.real[:, None, None, :]
        if kind == "causal":
            slots = torch.arange(keys.longest, device=visible.device)
            visible = visible & (slots <= slots[:, None])
        return cls(queries, keys, visible, kind, 0)

    def part(self, sequences: range) -> AttentionMask:
        """For some neighbouring sequences. Its pairs are not counted."""
        queries = self.queries.part(sequences)
        keys = queries if self.keys.offsets is self.queries.offsets else self.keys.part(sequences)
        return AttentionMask(queries, keys, self.visible[sequences.start : sequences.stop].clone(), self.kind, 0)

    def twice(self) -> AttentionMask:
        """For two versions of the same sequences, one after the other."""
        queries = self.queries.twice()
        keys = queries if self.keys.offsets is self.queries.offsets else self.keys.twice()
        return AttentionMask(queries, keys, torch.cat([self.visible] * 2), self.kind, 2 * self.pairs)

    @classmethod
    def _masked(cls, tokens: Packing, visible: Tensor, kind: Literal["causal", "custom"]) -> AttentionMask:
        visible = visible & tokens.real[:, None, :]
        real_queries = tokens.real[:, :, None]
        # Rows of padding see everything: some kernels give NaN gradients for a row that sees nothing.
        return cls(tokens, tokens, (visible | ~real_queries)[:, None], kind, int((visible & real_queries).sum()))


@former_keywords(pattern="mask")
@dataclass(frozen=True)
class Subset:
    """The rows whose final states are wanted, with the mask from them to all tokens."""

    rows: Tensor
    mask: AttentionMask
    pattern = alias_of("mask")
