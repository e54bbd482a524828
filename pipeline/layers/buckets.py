"""Rounding a batch's sizes up to a few values, as a compiled graph for fixed shapes needs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.layers.attention import Pattern
from pipeline.layers.packing import Packing

_STEPS_IN_AN_OCTAVE = 16
_FEWEST_TOKENS, _FEWEST_SEQUENCES, _LENGTH_STEP = 64, 8, 32


def bucketed(sequences: Packing) -> Pattern:
    """Full attention in these sequences and in fillers after them. It reads no value, so it can run on the device."""
    token_step = _step(sequences.tokens, _FEWEST_TOKENS)
    longest = _rounded_up(sequences.longest, _LENGTH_STEP)
    # Enough fillers to hold the most that rounding can add, and each gets at least one token.
    least = sequences.sequences + -(-token_step // (longest - 1))
    fillers = _rounded_up(least, _step(least, _FEWEST_SEQUENCES)) - sequences.sequences
    tokens = _rounded_up(sequences.tokens + fillers, token_step)
    numbers = torch.arange(fillers, dtype=torch.int32, device=sequences.real.device)
    lengths = torch.cat([sequences.lengths, (tokens - sequences.tokens + numbers) // fillers])
    filled = Packing.on_device(lengths, tokens, longest)
    return Pattern(filled, filled, filled.real[:, None, None, :], "full", 0)


def with_rows(states: Tensor, rows: int) -> Tensor:
    """Cut short, or lengthened with zeros."""
    return states if len(states) == rows else F.pad(states, (0, 0, 0, rows - len(states)))


def _step(size: int, least: int) -> int:
    return max(least, (1 << size.bit_length() - 1) // _STEPS_IN_AN_OCTAVE)


def _rounded_up(size: int, step: int) -> int:
    return size + -size % step
