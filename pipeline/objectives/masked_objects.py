"""ActBERT's masked object modelling."""

import torch.nn.functional as F
from torch import Tensor

from pipeline.core import chance
from pipeline.objectives.targets import Targets


def masked_object_loss(logits: Tensor, detected: Tensor, targets: Targets) -> Tensor:
    """KL(detector's distribution ‖ model's) for each selected region. Both are `(predictions, classes)`."""

    def guesses() -> chance.Guesses:
        found, shares = chance.Guesses.among(logits, detected.argmax(1)), detected.float()
        return found._replace(chance_loss=found.chance_loss * shares.sum(1) + shares.xlogy(shares).sum(1))

    chance.note(guesses)
    return targets.group_means(F.kl_div(logits.float().log_softmax(1), detected.float(), reduction="none").sum(1))
