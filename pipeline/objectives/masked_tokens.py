"""VLM's masked token model (MTM), and the masked modality model (MMM) that selects its targets."""

import numpy as np
import torch
from torch import Tensor

from pipeline.core import chance
from pipeline.layers.vocabulary import WordScores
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
    words: WordScores,
    frame_logits: Tensor,
    frame_group: Tensor,
    frame_selected: Tensor,
    predicts_frame: Tensor,
    targets: Targets,
) -> Tensor:
    """Each selected word or frame must pick itself, against the vocabulary and its group's unselected frames.

    `frame_logits` is `(predictions, frames)`. A word's label is its id, and a frame's is its number.
    """
    frame_labels = targets.labels.where(predicts_frame, 0)[:, None]
    own_frame = frame_logits.gather(1, frame_labels)[:, 0]
    negatives = (targets.group[:, None] == frame_group) & ~frame_selected
    # The vocabulary joins as one column, so that no row is without a candidate.
    others = torch.stack([words.log_partition, own_frame.masked_fill(~predicts_frame, -torch.inf)], 1)
    log_partition = torch.cat([others, frame_logits.masked_fill(~negatives, -torch.inf)], 1).logsumexp(1)

    def with_frames(among_words: chance.Guesses) -> chance.Guesses:
        assert among_words.classes and among_words.best_logit is not None and among_words.right is not None
        best_word, best_frame = among_words.best_logit, frame_logits.masked_fill(~negatives, -torch.inf).amax(1)
        right = (own_frame > best_word.maximum(best_frame)).where(
            predicts_frame, among_words.right & (best_word > best_frame)
        )
        candidates = among_words.chance_loss.exp() + negatives.sum(1) + predicts_frame
        guessed, labels = among_words.classes
        words_only = guessed.masked_fill(best_word <= best_frame, -1), labels.masked_fill(predicts_frame, -2)
        return chance.Guesses(candidates.log(), right, 1 / candidates, words_only)

    chance.revise(with_frames)
    return targets.group_means(log_partition - own_frame.where(predicts_frame, words.own))
