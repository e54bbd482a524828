"""Corruptions of one sample's inputs. They run in loader workers."""

import numpy as np

from pipeline.tokenizer import TextTokenizer


def mask_words(
    ids: np.ndarray, rate: float, tokenizer: TextTokenizer, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """BERT's corruption of all but the first and last token: the new ids, and which were selected.

    Of the selected tokens, 80% become `[MASK]`, 10% a uniform draw from the vocabulary, and 10% stay.
    """
    select, treat, replacement = rng.random((3, len(ids)))
    selected = select < rate
    selected[0] = selected[-1] = False
    changed = np.where(treat < 0.8, tokenizer.mask_id, (replacement * tokenizer.size).astype(np.int64))
    return np.where(selected & (treat < 0.9), changed, ids), selected


def select_frames(frames: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    return rng.random(frames) < rate
