"""Where each sequence lies in a flat tensor of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Built in loader workers, so that a step never waits on the device for a shape."""

    offsets: Tensor
    """int32 `(sequences + 1,)`: where each sequence starts."""
    sequence: Tensor
    """`(tokens,)`: the sequence that holds each token."""
    position: Tensor
    """`(tokens,)`: each token's place in its sequence."""
    slots: Tensor
    """`(tokens,)`: each token's place in the flattened `real`."""
    real: Tensor
    """bool `(sequences, longest)`: true at tokens."""
    host_offsets: np.ndarray | None = None
    """The offsets where they can be read without waiting. None if they were worked out on a GPU."""

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray) -> Packing:
        lengths = np.asarray(lengths, dtype=np.int64)
        if lengths.min() < 1:
            raise ValueError("every sequence needs at least one token")
        real = np.arange(lengths.max()) < lengths[:, None]
        (slots,), sequence = real.ravel().nonzero(), np.arange(len(lengths)).repeat(lengths)
        offsets = np.zeros(len(lengths) + 1, np.int32)
        offsets[1:] = lengths.cumsum()
        position = slots - sequence * real.shape[1]
        starts, own, places, flat, mask = map(torch.from_numpy, (offsets, sequence, position, slots, real))
        return cls(starts, own, places, flat, mask, offsets)

    @classmethod
    def on_device(cls, lengths: Tensor, tokens: int, longest: int) -> Packing:
        """Given the lengths' sum and a bound on them, it reads no value, and so does not wait for the device."""
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
        sequence = torch.repeat_interleave(lengths.long(), output_size=tokens)
        position = torch.arange(tokens, device=lengths.device) - offsets.index_select(0, sequence)
        real = torch.arange(longest, device=lengths.device) < lengths[:, None]
        known = offsets.numpy() if offsets.is_cpu else None
        return cls(offsets, sequence, position, sequence * longest + position, real, known)

    @property
    def sequences(self) -> int:
        return self.real.shape[0]

    @property
    def longest(self) -> int:
        return self.real.shape[1]

    @property
    def tokens(self) -> int:
        return self.slots.shape[0]

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @property
    def _is_dense(self) -> bool:
        """A compiled layer does not ask, or it would be compiled again for the batch whose answer differs."""
        return not torch.compiler.is_compiling() and self.tokens == self.real.numel()

    def one_longer(self) -> Packing:
        """With one more token at the end of each sequence."""
        return Packing.on_device(self.lengths + 1, self.tokens + self.sequences, self.longest + 1)

    def twice(self) -> Packing:
        """These sequences and then the same again."""
        known, tokens = self.host_offsets, self.tokens
        return Packing(
            torch.cat([self.offsets[:-1], self.offsets + tokens]),
            torch.cat([self.sequence, self.sequence + self.sequences]),
            torch.cat([self.position, self.position]),
            torch.cat([self.slots, self.slots + self.real.numel()]),
            torch.cat([self.real, self.real]),
            None if known is None else np.append(known[:-1], known + tokens),
        )

    def rows_of(self, sequences: range) -> slice:
        assert self.host_offsets is not None
        return slice(int(self.host_offsets[sequences.start]), int(self.host_offsets[sequences.stop]))

    def part(self, sequences: range) -> Packing:
        """Some neighbouring sequences, with the `longest` of them all."""
        rows, first = self.rows_of(sequences), sequences.start
        return Packing(
            self.offsets[first : sequences.stop + 1] - rows.start,
            self.sequence[rows] - first,
            self.position[rows].clone(),  # Not views, whose offsets a compiled layer would be specialised to.
            self.slots[rows] - first * self.longest,
            self.real[first : sequences.stop].clone(),
        )

    def pad(self, flat: Tensor) -> Tensor:
        """`(tokens, ...)` to `(sequences, longest, ...)`, with zeros after each sequence."""
        if not self._is_dense:
            flat = flat.new_zeros(self.real.numel(), *flat.shape[1:]).index_copy_(0, self.slots, flat)
        return flat.unflatten(0, self.real.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self._is_dense else flat.index_select(0, self.slots)

    def mean(self, states: Tensor, skip_first: bool = False) -> Tensor:
        """fp32 `(sequences, width)`: the mean state of each sequence."""
        padded = self.pad(states.float())
        if skip_first:
            return padded[:, 1:].sum(1) / (self.lengths[:, None] - 1)
        return padded.sum(1) / self.lengths[:, None]


def pack(arrays: Sequence[np.ndarray]) -> tuple[Tensor, Packing]:
    """Concatenate sequences without padding. The `Packing` says where each one lies."""
    return torch.from_numpy(np.concatenate(arrays)), Packing.of([len(array) for array in arrays])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + length)` over both arrays."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
