"""Rounding a batch's sizes up to a few values, as a CUDA graph's fixed shapes need.

A bucket depends on the batch alone, never on earlier ones, so a continued run computes what an unbroken one does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.layers.packing import Packing

_TOKEN_STEPS_IN_AN_OCTAVE, _SEQUENCE_STEPS_IN_AN_OCTAVE = 16, 4
_FEWEST_TOKENS, _FEWEST_SEQUENCES, _SHORT, _LENGTH_STEP = 256, 32, 64, 128


class Bucket(NamedTuple):
    """Room for some sequences and for fillers after them, which take up the tokens that are left."""

    tokens: int
    sequences: int
    longest: int

    def fill(self, offsets: Tensor, packing: Packing) -> None:
        """Write where `packing`'s sequences and the fillers start into `offsets`. It reads no value back."""
        fillers, spare = self.sequences - packing.sequences, self.tokens - packing.tokens
        scaled = torch.arange(packing.tokens * fillers, self.tokens * fillers + 1, spare, device=offsets.device)
        offsets.copy_(torch.cat([packing.offsets[:-1], scaled // fillers]))

    def packing(self, offsets: Tensor) -> Packing:
        return Packing.on_device(offsets.diff(), self.tokens, self.longest)


def buckets_for(packings: Sequence[Packing]) -> tuple[Bucket, ...]:
    """For packings of equally many sequences, which get equally many fillers."""
    lengths = [_SHORT if one.longest <= _SHORT else _rounded_up(one.longest, _LENGTH_STEP) for one in packings]
    steps = [_step(one.tokens, _TOKEN_STEPS_IN_AN_OCTAVE, _FEWEST_TOKENS) for one in packings]
    # Enough fillers to hold the most that rounding can add, and each gets at least one token.
    real = packings[0].sequences
    least = real + max(-(-step // (longest - 1)) for step, longest in zip(steps, lengths, strict=True))
    sequences = _rounded_up(least, _step(least, _SEQUENCE_STEPS_IN_AN_OCTAVE, _FEWEST_SEQUENCES))
    return tuple(
        Bucket(_rounded_up(one.tokens + sequences - real, step), sequences, longest)
        for one, step, longest in zip(packings, steps, lengths, strict=True)
    )


def _step(size: int, steps_in_an_octave: int, least: int) -> int:
    return max(least, (1 << size.bit_length() - 1) // steps_in_an_octave)


def _rounded_up(size: int, step: int) -> int:
    return size + -size % step
