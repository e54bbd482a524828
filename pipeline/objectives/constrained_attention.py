"""DeCEMBERT's constrained attention: a clip's frames should attend to one of three neighbouring captions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.config.model import Normalisation
from pipeline.core import chance
from pipeline.layers.kernels.attention import attention_probabilities
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, ranges
from pipeline.objectives.targets import Targets

_NEVER_ZERO = 1e-12
_ABSENT = -1e4


class Focus(NamedTuple):
    """Places in one sequence: the centre caption's frames, and the words of the previous, centre and next caption."""

    frames: np.ndarray
    captions: Sequence[np.ndarray]

    @property
    def offers_a_choice(self) -> bool:
        return len(self.frames) > 0 and sum(len(words) > 0 for words in self.captions) > 1


@dataclass(frozen=True)
class AttentionBlocks:
    """Where the loss reads the attention matrices: only the examples that it scores, and only their focus's rows."""

    query_rows: Tensor
    key_rows: Tensor
    mask: AttentionMask
    cells: Tensor
    """`(2, examples, 3, frames, words)` into the flattened `(queries, longest key)` probabilities: frames as queries,
    then words as queries. A short axis repeats its cells, which changes no maximum."""
    frame_weight: Tensor
    """`(examples, frames)`: one over the number of frames, and zero at the repeats. Likewise `word_weight`."""
    word_weight: Tensor
    """`(examples, 3, words)`."""
    targets: Targets

    @classmethod
    def of(cls, focuses: Sequence[Focus | None], sequences: Packing, groups: int) -> AttentionBlocks:
        """`focuses` has an entry for each sequence. None, or a focus that offers no choice, is skipped."""
        scored = {number: focus for number, focus in enumerate(focuses) if focus and focus.offers_a_choice}
        numbers = np.array(list(scored), dtype=np.int64)
        targets = Targets.of(np.arange(len(numbers)), numbers, numbers // (len(focuses) // groups), groups)
        # With nothing to score, one cell is read and not counted, so the graph is the same on every rank.
        read = scored or {0: Focus(np.arange(1), [np.arange(1)] * 3)}
        starts, lengths = (side.numpy().astype(np.int64)[list(read)] for side in (sequences.offsets, sequences.lengths))

        parts = [part for focus in read.values() for part in (focus.frames, *focus.captions)]
        places, sizes = np.concatenate(parts), np.array([len(part) for part in parts]).reshape(-1, 4)
        firsts = np.cumsum(sizes).reshape(sizes.shape) - sizes
        frames, frame_weight = _padded(firsts[:, 0], sizes[:, 0])
        words, word_weight = _padded(np.where(sizes[:, 1:] > 0, firsts[:, 1:], 0), sizes[:, 1:])
        frames, words, longest = frames[:, None, :, None], words[:, :, None, :], lengths.max()
        return cls(
            torch.from_numpy(np.repeat(starts, sizes.sum(1)) + places),
            torch.from_numpy(ranges(starts, lengths)),
            AttentionMask.full(Packing.of(sizes.sum(1)), Packing.of(lengths)),
            torch.from_numpy(np.stack([frames * longest + places[words], words * longest + places[frames]])),
            frame_weight,
            word_weight,
            targets,
        )


def _padded(firsts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Runs of numbers, each repeated up to the longest, and the weights that average a run once."""
    slots, divisors = np.arange(sizes.max()), np.maximum(sizes, 1)[..., None]
    weights = ((slots < sizes[..., None]) / divisors).astype(np.float32)
    return firsts[..., None] + slots % divisors, torch.from_numpy(weights)


def caption_attention(query: Tensor, key: Tensor, blocks: AttentionBlocks) -> Tensor:
    """The paper's u and u' as `(examples, 2, 3, heads)`, from one layer's `(tokens, heads, head width)` projections."""
    query, key = query.index_select(0, blocks.query_rows), key.index_select(0, blocks.key_rows)
    probabilities = attention_probabilities(query, key, blocks.mask).transpose(1, 2).flatten(0, 1)
    to_words, to_frames = probabilities.index_select(0, blocks.cells.flatten()).unflatten(0, blocks.cells.shape)
    from_frames = (to_words.amax(2) * blocks.word_weight[..., None]).sum(2)
    from_words = (to_frames.amax(3) * blocks.frame_weight[:, None, :, None]).sum(2)
    return torch.stack([from_frames, from_words], 1)


def constrained_attention_loss(
    layers: Sequence[Tensor], blocks: AttentionBlocks, normalisation: Normalisation
) -> Tensor:
    """The entropy of each layer's `caption_attention` over the captions that have words.

    It is averaged over both directions, the layers, the heads and a group's examples.
    """
    strengths = torch.cat(list(layers), 3)
    logits = strengths if normalisation == "softmax" else (strengths + _NEVER_ZERO).log()
    absent = blocks.word_weight[:, None, :, :1] == 0
    log_shares = logits.masked_fill(absent, _ABSENT).log_softmax(2)
    entropies = -(log_shares.exp() * log_shares).sum(2).mean((1, 2))
    chance.note(lambda: chance.Guesses(blocks.targets.select((~absent).sum((1, 2, 3)).float().log())))
    return blocks.targets.group_means(blocks.targets.select(entropies))
