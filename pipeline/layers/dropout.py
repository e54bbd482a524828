"""Dropout that is cheap on a CPU too, where torch draws a double for every element on one thread."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16
_DRAWS_IN_A_WORD = 4


def dropout(states: Tensor, rate: float, training: bool) -> Tensor:
    """On a CPU each element gets 16 random bits, so the rate is met to within 1 in 65,536."""
    if not (training and rate):
        return states
    if states.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(states, rate)
    if not (dropped := min(round(rate * _LEVELS), _LEVELS - 1)):
        return states
    words = torch.empty(-(-states.numel() // _DRAWS_IN_A_WORD), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: states.numel()].view(states.shape)
    # 0 or 1, in place and as bytes: comparing and multiplying by booleans are not vectorised.
    kept = draws.clamp_(dropped - _LEVELS // 2 - 1, dropped - _LEVELS // 2).sub_(dropped - _LEVELS // 2 - 1)
    return states * (kept.to(states.dtype) * (_LEVELS / (_LEVELS - dropped)))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)
