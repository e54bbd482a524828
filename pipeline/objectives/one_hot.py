"""DeCEMBERT's form of the binary matching loss."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core import chance
from pipeline.objectives.targets import Targets

_LN_2 = math.log(2)


def one_hot_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Each of the `(predictions, classes)` logits is its own yes-or-no question: the mean binary cross-entropy."""
    one_hot = targets.labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    losses = F.binary_cross_entropy_with_logits(logits.float(), one_hot.float(), reduction="none")
    chance.note(lambda: chance.Guesses.among(logits, targets.labels)._replace(chance_loss=losses[:, 0] * 0 + _LN_2))
    return targets.group_means(losses.mean(1))
