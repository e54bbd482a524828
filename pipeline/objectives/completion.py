"""Losses for predicting what was hidden or shuffled."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.core import chance
from pipeline.objectives.targets import Targets


def dot_products(queries: Tensor, keys: Tensor) -> Tensor:
    """`(..., queries, keys)` in fp32, whatever the precision of the step."""
    with torch.autocast(keys.device.type, enabled=False):
        return queries.float() @ keys.float().mT


def classification_loss(logits: Tensor, targets: Targets, label_smoothing: float = 0.0) -> Tensor:
    """Any objective that picks a class, from `(predictions, classes)` logits: words, actions, orders and matches."""
    losses = F.cross_entropy(logits.float(), targets.labels, reduction="none", label_smoothing=label_smoothing)
    chance.note(lambda: chance.Guesses.among(logits, targets.labels))
    return targets.group_means(losses)


def word_loss(head: nn.Module, states: Tensor, targets: Targets) -> Tensor:
    """`classification_loss` of a TiedHead on the targets' rows of `states`, without holding all its logits."""
    return targets.group_means(head(targets.select(states), targets.labels))


def masked_frame_nce(predictions: Tensor, frames: Tensor, frame_group: Tensor, targets: Targets) -> Tensor:
    """UniVL's and CBT's MFM-NCE: each prediction must pick its clean frame from all the frames of its group.

    `frames` is `(frames, features)` and keeps its gradient; `targets.labels` index it.
    """
    logits = dot_products(predictions, frames)
    return classification_loss(logits.masked_fill(targets.group[:, None] != frame_group, -torch.inf), targets)


def intra_video_nce(predictions: Tensor, frames: Tensor, clip_of_frame: Tensor, targets: Targets) -> Tensor:
    """VICTOR's intra-MFM: the same, among the frames of the prediction's own clip."""
    other_clip = clip_of_frame.index_select(0, targets.labels)[:, None] != clip_of_frame
    return classification_loss(dot_products(predictions, frames).masked_fill(other_clip, -torch.inf), targets)


def frame_regression(predictions: Tensor, frames: Tensor, targets: Targets) -> Tensor:
    """HERO's MFM regression: the squared distance to the clean frame, which `targets.labels` index."""
    clean = frames.float().index_select(0, targets.labels)
    chance.note(lambda: _nearest_frames(predictions, clean, targets.group))
    return targets.group_means((predictions.float() - clean).square().sum(1))


def _nearest_frames(predictions: Tensor, clean: Tensor, group: Tensor) -> chance.Guesses:
    """A prediction is right if no other hidden frame of its group is nearer. Chance predicts the mean frame."""
    together, lengths = group[:, None] == group, clean.square().sum(1)
    closeness = (2 * dot_products(predictions, clean) - lengths).masked_fill(~together, -torch.inf)
    apart = (lengths[:, None] + lengths - 2 * dot_products(clean, clean)) * together
    counts, own = together.sum(1), torch.arange(len(clean), device=clean.device)
    right = closeness.argmax(1) == own if len(clean) else own.bool()
    return chance.Guesses(apart.sum(1) / (2 * (counts - 1).clamp(min=1)), right, 1 / counts)
