"""Losses for predicting what was hidden."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.objectives.targets import Targets


def classification_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Masked language modelling and language reconstruction, from `(predictions, classes)` logits."""
    return targets.group_means(F.cross_entropy(logits.float(), targets.labels, reduction="none"))


def masked_frame_nce(predictions: Tensor, frames: Tensor, frame_group: Tensor, targets: Targets) -> Tensor:
    """UniVL's MFM-NCE: each prediction must pick its clean frame from all the frames of its group.

    `frames` is `(frames, features)` and keeps its gradient; `targets.labels` index it.
    """
    with torch.autocast(frames.device.type, enabled=False):
        logits = predictions.float() @ frames.float().T
    return classification_loss(logits.masked_fill(targets.group[:, None] != frame_group, -torch.inf), targets)
