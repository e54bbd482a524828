"""Records to UniVL batches. All corruption and index arithmetic happens here, in loader workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clip_readers import read_views
from datamodules.batches.clips import draw_bag
from datamodules.batches.phases import Phases, in_phases
from datamodules.shards.stored import StoredRecord
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, ranges
from pipeline.layers.transformer import Subset
from pipeline.models.common.base import Collator
from pipeline.models.univl.config import UniVLData
from pipeline.objectives.corruption import DRAWS_A_TOKEN, Deferred, Draws, lengths_of, unjoined
from pipeline.objectives.targets import Targets

CROSS_OBJECTIVES = frozenset({"mlm", "mfm_nce", "lr", "align"})
"""The objectives that read the cross encoder, whose inputs are corrupted."""


@dataclass(frozen=True)
class Corruption:
    masked_ids: np.ndarray
    selected_words: np.ndarray
    selected_frames: np.ndarray
    decoder_ids: np.ndarray
    decoder_labels: np.ndarray


@dataclass(frozen=True)
class Pair:
    """One clip and its caption as `[CLS] words [SEP]`."""

    ids: np.ndarray
    video: np.ndarray
    corruption: Corruption | None = None


Bag = Sequence[Pair]


@dataclass(eq=False)
class SampledBag(Deferred[Pair]):
    collator: UniVLCollator
    sentences: list[np.ndarray]
    videos: list[np.ndarray]
    text_deleted: bool
    draws: np.ndarray | None

    def corrupted(self) -> list[Pair]:
        return _JoinedPairs.corrupted([self]).split()


@dataclass(frozen=True)
class _JoinedPairs:
    """The arrays of many pairs, end to end."""

    ids: np.ndarray
    text_lengths: np.ndarray
    videos: list[np.ndarray]
    corruption: Corruption | None
    decoder_lengths: np.ndarray

    @classmethod
    def of(cls, bags: list[Bag]) -> _JoinedPairs:
        sampled = cast(list[SampledBag], bags)
        if all(type(bag) is SampledBag and bag.is_untouched and bag.collator is sampled[0].collator for bag in bags):
            return cls.corrupted(sampled)
        pairs = [pair for bag in bags for pair in bag]
        texts, changes = [pair.ids for pair in pairs], [pair.corruption for pair in pairs if pair.corruption]
        arrays = zip(*(vars(change).values() for change in changes), strict=True)
        corruption = Corruption(*map(np.concatenate, arrays)) if changes else None
        decoder_lengths = lengths_of([change.decoder_ids for change in changes])
        return cls(np.concatenate(texts), lengths_of(texts), [p.video for p in pairs], corruption, decoder_lengths)

    @classmethod
    def corrupted(cls, bags: list[SampledBag]) -> _JoinedPairs:
        data, tokenizer = bags[0].collator.data, bags[0].collator.tokenizer
        sentences = [sentence for bag in bags for sentence in bag.sentences]
        videos = [video for bag in bags for video in bag.videos]
        whole, lengths = np.concatenate(sentences), lengths_of(sentences)
        deleted, ends = np.array([bag.text_deleted for bag in bags for _ in bag.sentences]), lengths.cumsum()
        is_first, is_last = np.zeros((2, len(whole)), dtype=bool)
        is_first[ends - lengths] = is_last[ends - 1] = True
        ids = whole[~deleted.repeat(lengths) | is_first | is_last]
        text_lengths, frame_counts, decoder_lengths = np.where(deleted, 2, lengths), lengths_of(videos), lengths - 1
        corruption = None
        if values := [bag.draws for bag in bags if bag.draws is not None]:
            draws = Draws(np.concatenate(values), DRAWS_A_TOKEN * (text_lengths + decoder_lengths) + frame_counts)
            corruption = Corruption(
                *draws.mask_words(ids, text_lengths, data.word_mask_rate, tokenizer),
                draws.select_frames(frame_counts, data.frame_mask_rate),
                decoder_ids=draws.mask_words(whole[~is_last], decoder_lengths, data.word_mask_rate, tokenizer)[0],
                decoder_labels=whole[~is_first],
            )
        return cls(ids, text_lengths, videos, corruption, decoder_lengths)

    def split(self) -> list[Pair]:
        text, decoder, parts = self.text_lengths, self.decoder_lengths, []
        if self.corruption:
            arrays = map(
                unjoined, vars(self.corruption).values(), (text, text, lengths_of(self.videos), decoder, decoder)
            )
            parts.append(map(Corruption, *arrays))
        return list(map(Pair, unjoined(self.ids, text), map(np.copy, self.videos), *parts))


@dataclass(frozen=True)
class CrossInputs:
    """The cross encoder runs once, on the matched pairs and then every other text and clip of each group.

    Its output holds all states of the matched pairs, then only the first state of each other pair.
    """

    masked_ids: Tensor
    frame_selected: Tensor
    """bool `(frames, 1)`."""
    frame_group: Tensor
    rows: Tensor
    """The rows of `[text states; video states]` that make up the sequences."""
    mask: AttentionMask
    kept: Subset
    matched_tokens: int
    score_rows: Tensor
    """`(groups, texts, clips)`: the output row of each pair's first state. Empty without alignment."""
    words: Targets
    frames: Targets
    decoder_ids: Tensor
    decoder_mask: AttentionMask
    decoder_to_memory: AttentionMask
    decoder_words: Targets


@dataclass(frozen=True)
class UniVLBatch:
    bag_size: int
    ids: Tensor
    text: AttentionMask
    video: Tensor
    """fp16 `(frames, features)`, or uint8 `(frames, window, size, size, 3)` for a backbone."""
    frames: AttentionMask
    cross: CrossInputs | None


@dataclass(frozen=True)
class UniVLCollator(Collator):
    data: UniVLData

    @in_phases
    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Phases[Bag]:
        clips = draw_bag(stored.outline, self.data.bag_size, self.data.min_clip_seconds, rng)
        yield
        videos = read_views(self.reader, stored, [(clip.start, clip.end) for clip in clips], rng)
        yield
        sentences = [self.tokenizer.sentence(clip.text, self.data.max_tokens) for clip in clips]
        return self.bag(sentences, videos, rng)

    def bag(self, sentences: list[np.ndarray], videos: list[np.ndarray], rng: np.random.Generator) -> Bag:
        text_deleted = rng.random() < self.data.text_deletion_rate
        if CROSS_OBJECTIVES.isdisjoint(self.objectives):
            return SampledBag(self, sentences, videos, text_deleted, None)
        tokens = sum(map(len, sentences))
        encoded, decoded = 2 * len(sentences) if text_deleted else tokens, tokens - len(sentences)
        draws = rng.random(DRAWS_A_TOKEN * (encoded + decoded) + sum(map(len, videos)))
        return SampledBag(self, sentences, videos, text_deleted, draws)

    def previewed(self, bag: Bag) -> list[Pair]:
        return list(bag)

    def collate(self, groups: list[list[Bag]]) -> UniVLBatch:
        return collate(groups, all_pairs="align" in self.objectives)


def collate(groups: list[list[Bag]], all_pairs: bool) -> UniVLBatch:
    pairs = _JoinedPairs.of([bag for group in groups for bag in group])
    ids, video = torch.from_numpy(pairs.ids), torch.from_numpy(np.concatenate(pairs.videos))
    text, frames = Packing.of(pairs.text_lengths), Packing.of(lengths_of(pairs.videos))
    cross = _cross_inputs(pairs, text, frames, len(groups), all_pairs) if pairs.corruption else None
    return UniVLBatch(len(groups[0][0]), ids, AttentionMask.full(text), video, AttentionMask.full(frames), cross)


@lru_cache(maxsize=8)
def _pairings(groups: int, group_pairs: int, all_pairs: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The text and the clip of each of the cross encoder's sequences, and the sequence of each score."""
    members = np.arange(groups * group_pairs).reshape(groups, group_pairs)
    text_grid, clip_grid = np.broadcast_arrays(members[:, :, None], members[:, None, :])
    mismatched = (text_grid != clip_grid) & all_pairs
    text_of, clip_of = (np.concatenate([members.ravel(), grid[mismatched]]) for grid in (text_grid, clip_grid))
    pair_of = text_grid.copy()
    pair_of[mismatched] = np.arange(members.size, len(text_of))
    return text_of, clip_of, pair_of if all_pairs else pair_of[:0]


def _cross_inputs(pairs: _JoinedPairs, text: Packing, frames: Packing, groups: int, all_pairs: bool) -> CrossInputs:
    count, corruption = len(pairs.videos), pairs.corruption
    assert corruption is not None
    group_pairs = count // groups
    text_lengths, frame_lengths = pairs.text_lengths, lengths_of(pairs.videos)

    text_of, clip_of, pair_of = _pairings(groups, group_pairs, all_pairs)
    starts, parts = np.empty((2, len(text_of), 2), np.int64)
    starts[:, 0], starts[:, 1] = text.offsets.numpy()[text_of], text.tokens + frames.offsets.numpy()[clip_of]
    parts[:, 0], parts[:, 1] = text_lengths[text_of], frame_lengths[clip_of]
    lengths = parts[:, 0] + parts[:, 1]
    sequences, matched = Packing.of(lengths), Packing.of(lengths[:count])

    kept_lengths = lengths.copy()
    kept_lengths[count:] = 1
    kept = Packing.of(kept_lengths)
    kept_starts = kept.offsets.numpy().astype(np.int64)
    # The matched pairs come first and are kept whole, so their rows are the same before and after.
    kept_rows = np.concatenate([np.arange(matched.tokens), sequences.offsets.numpy()[count:-1]])

    (words,), (hidden,) = corruption.selected_words.nonzero(), corruption.selected_frames.nonzero()
    word_pair, frame_pair = text.sequence.numpy()[words], frames.sequence.numpy()
    word_rows, frame_group = words + frames.offsets.numpy()[word_pair], frame_pair // group_pairs
    frame_rows = hidden + text.offsets.numpy()[frame_pair[hidden] + 1]
    decoder = Packing.of(pairs.decoder_lengths)

    return CrossInputs(
        masked_ids=torch.from_numpy(corruption.masked_ids),
        frame_selected=torch.from_numpy(corruption.selected_frames[:, None]),
        frame_group=torch.from_numpy(frame_group),
        rows=torch.from_numpy(ranges(starts.ravel(), parts.ravel())),
        mask=AttentionMask.full(sequences),
        kept=Subset(torch.from_numpy(kept_rows), AttentionMask.full(kept, sequences)),
        matched_tokens=matched.tokens,
        score_rows=torch.from_numpy(kept_starts[pair_of]),
        words=Targets.of(word_rows, pairs.ids[words], word_pair // group_pairs, groups),
        frames=Targets.of(frame_rows, hidden, frame_group[hidden], groups),
        decoder_ids=torch.from_numpy(corruption.decoder_ids),
        decoder_mask=AttentionMask.causal(decoder),
        decoder_to_memory=AttentionMask.full(decoder, matched),
        decoder_words=Targets.of(
            np.arange(decoder.tokens), corruption.decoder_labels, decoder.sequence.numpy() // group_pairs, groups
        ),
    )
