"""VLM's masked token model (MTM), and the masked modality model (MMM) that selects its targets."""

import numpy as np
import torch
from torch import Tensor

from pipeline.objectives.completion import classification_loss
from pipeline.objectives.targets import Targets


def modality_rates(
    word_rate: float, frame_rate: float, whole_text_rate: float, whole_video_rate: float, rng: np.random.Generator
) -> tuple[float, float]:
    """MMM: the rates at which one clip's words and frames are selected. Some clips lose one side and keep the other."""
    draw = rng.random()
    if draw < whole_text_rate:
        return 1.0, 0.0
    return (0.0, 1.0) if draw < whole_text_rate + whole_video_rate else (word_rate, frame_rate)


def masked_token_loss(
    word_logits: Tensor, frame_logits: Tensor, frame_group: Tensor, frame_selected: Tensor, targets: Targets
) -> Tensor:
    """Each selected word or frame must pick itself, against the vocabulary and its group's unselected frames.

    The logits are `(predictions, vocabulary)` and `(predictions, frames)`. A word's label is its id, and a frame's is
    its number plus the size of the vocabulary.
    """
    frame_labels = word_logits.shape[1] + torch.arange(len(frame_group), device=frame_group.device)
    negatives = (targets.group[:, None] == frame_group) & ~frame_selected
    candidates = negatives | (targets.labels[:, None] == frame_labels)
    logits = torch.cat([word_logits.float(), frame_logits.float().masked_fill(~candidates, -torch.inf)], 1)
    return classification_loss(logits, targets)
