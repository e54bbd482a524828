"""Dropout that is cheap on a CPU, where torch draws a double for every element, and repeatable when compiled."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16
_DRAWS_IN_A_WORD = 4
_LOW_32_BITS = 2**32 - 1
_always_hashed = False


def dropout(states: Tensor, rate: float, training: bool) -> Tensor:
    """On a CPU each element gets 16 random bits, so the rate is met to within 1 in 65,536."""
    if not (training and rate):
        return states
    if torch.compiler.is_compiling() or _always_hashed:
        return _hashed(states, rate)
    if states.device.type != "cpu":
        return F.dropout(states, rate)
    if not (dropped := min(round(rate * _LEVELS), _LEVELS - 1)):
        return states
    words = torch.empty(-(-states.numel() // _DRAWS_IN_A_WORD), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: states.numel()].view(states.shape)
    # 0 or 1, in place and as bytes: comparing and multiplying by booleans are not vectorised.
    kept = draws.clamp_(dropped - _LEVELS // 2 - 1, dropped - _LEVELS // 2).sub_(dropped - _LEVELS // 2 - 1)
    return states * (kept.to(states.dtype) * (_LEVELS / (_LEVELS - dropped)))


def _hashed(states: Tensor, rate: float) -> Tensor:
    """The mask is a hash of each element's place and of two random keys.

    So it is the same however kernels are fused, with or without gradients, and whatever rows follow. Gradient caching
    depends on that, and the compiler's own random numbers do not promise it. The multipliers are those that the Hash
    Prospector project found to mix 32 bits best.
    """
    keys = torch.randint(2**32, (2,), device=states.device)
    bits = (torch.arange(states.numel(), device=states.device).view(states.shape) + keys[0]) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 15) ^ keys[1]) * 0x735A2D97) & _LOW_32_BITS
    return states * (bits >= round(rate * 2**32)) * (1 / (1 - rate))


@contextmanager
def drawing_as_if_compiled() -> Iterator[None]:
    """Have uncompiled layers drop what compiled ones would, so that the two can be compared."""
    global _always_hashed
    before, _always_hashed = _always_hashed, True
    try:
        yield
    finally:
        _always_hashed = before


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)
