"""Records to UniVL batches. All corruption and index arithmetic happens here, in loader workers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datamodules.clips import draw_bag
from datamodules.shards.stored import StoredRecord
from pipeline.layers.attention import Pattern
from pipeline.layers.packing import Packing, pack, ranges
from pipeline.layers.transformer import Subset
from pipeline.models.base import Builder
from pipeline.models.univl.config import UniVLData
from pipeline.objectives.corruption import mask_words, select_frames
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


Bag = list[Pair]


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
    pattern: Pattern
    kept: Subset
    matched_tokens: int
    score_rows: Tensor
    """`(groups, texts, clips)`: the output row of each pair's first state. Empty without alignment."""
    words: Targets
    frames: Targets
    decoder_ids: Tensor
    decoder_pattern: Pattern
    decoder_to_memory: Pattern
    decoder_words: Targets


@dataclass(frozen=True)
class UniVLBatch:
    bag_size: int
    ids: Tensor
    text: Pattern
    video: Tensor
    """fp16 `(frames, features)`, or uint8 `(frames, window, size, size, 3)` for a backbone."""
    frames: Pattern
    cross: CrossInputs | None


@dataclass(frozen=True)
class UniVLBuilder(Builder):
    data: UniVLData

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Bag:
        clips = draw_bag(stored.outline, self.data.bag_size, self.data.min_clip_seconds, rng)
        videos = self.reader.read(stored, [(clip.start, clip.end) for clip in clips], rng)
        sentences = [self.tokenizer.sentence(clip.text, self.data.max_tokens) for clip in clips]
        return self.bag(sentences, videos, rng)

    def bag(self, sentences: list[np.ndarray], videos: list[np.ndarray], rng: np.random.Generator) -> Bag:
        text_deleted = rng.random() < self.data.text_deletion_rate
        pairs = []
        for sentence, video in zip(sentences, videos, strict=True):
            ids = sentence[[0, -1]] if text_deleted else sentence
            corruption = None
            if not CROSS_OBJECTIVES.isdisjoint(self.objectives):
                corruption = Corruption(
                    *mask_words(ids, self.data.word_mask_rate, self.tokenizer, rng),
                    select_frames(len(video), self.data.frame_mask_rate, rng),
                    decoder_ids=mask_words(sentence[:-1], self.data.word_mask_rate, self.tokenizer, rng)[0],
                    decoder_labels=sentence[1:],
                )
            pairs.append(Pair(ids, video, corruption))
        return pairs

    def collate(self, groups: list[list[Bag]]) -> UniVLBatch:
        return collate(groups, all_pairs="align" in self.objectives)


def collate(groups: list[list[Bag]], all_pairs: bool) -> UniVLBatch:
    pairs = [pair for group in groups for bag in group for pair in bag]
    ids, text = pack([pair.ids for pair in pairs])
    video, frames = pack([pair.video for pair in pairs])
    corruptions = [pair.corruption for pair in pairs if pair.corruption]
    cross = _cross_inputs(corruptions, ids.numpy(), text, frames, len(groups), all_pairs) if corruptions else None
    return UniVLBatch(len(groups[0][0]), ids, Pattern.full(text), video, Pattern.full(frames), cross)


def _cross_inputs(
    corruptions: list[Corruption], ids: np.ndarray, text: Packing, frames: Packing, groups: int, all_pairs: bool
) -> CrossInputs:
    count = len(corruptions)
    group_pairs = count // groups
    text_lengths, frame_lengths = text.lengths.numpy().astype(np.int64), frames.lengths.numpy().astype(np.int64)

    members = np.arange(count).reshape(groups, group_pairs)
    text_grid, clip_grid = np.broadcast_arrays(members[:, :, None], members[:, None, :])
    mismatched = (text_grid != clip_grid) & all_pairs
    text_of = np.concatenate([members.ravel(), text_grid[mismatched]])
    clip_of = np.concatenate([members.ravel(), clip_grid[mismatched]])
    starts = np.stack([text.offsets.numpy()[text_of], text.tokens + frames.offsets.numpy()[clip_of]], 1)
    parts = np.stack([text_lengths[text_of], frame_lengths[clip_of]], 1)
    lengths = parts.sum(1)
    sequences, matched = Packing.of(lengths), Packing.of(lengths[:count])

    kept_lengths = np.where(np.arange(len(lengths)) < count, lengths, 1)
    kept_rows = ranges(sequences.offsets.numpy()[:-1], kept_lengths)
    matched_starts = matched.offsets.numpy()[:-1].astype(np.int64)
    score_rows = matched_starts[text_grid]
    score_rows[mismatched] = matched.tokens + np.arange(len(lengths) - count)

    words = np.flatnonzero(np.concatenate([c.selected_words for c in corruptions]))
    word_group = text.sequence.numpy() // group_pairs
    word_rows = ranges(matched_starts, text_lengths)
    frame_selected = np.concatenate([c.selected_frames for c in corruptions])
    hidden = np.flatnonzero(frame_selected)
    frame_group = frames.sequence.numpy() // group_pairs
    frame_rows = ranges(matched_starts + text_lengths, frame_lengths)
    decoder_ids, decoder = pack([c.decoder_ids for c in corruptions])
    decoder_labels = np.concatenate([c.decoder_labels for c in corruptions])

    return CrossInputs(
        masked_ids=torch.from_numpy(np.concatenate([c.masked_ids for c in corruptions])),
        frame_selected=torch.from_numpy(frame_selected[:, None]),
        frame_group=torch.from_numpy(frame_group),
        rows=torch.from_numpy(ranges(starts.ravel(), parts.ravel())),
        pattern=Pattern.full(sequences),
        kept=Subset(torch.from_numpy(kept_rows), Pattern.full(Packing.of(kept_lengths), sequences)),
        matched_tokens=matched.tokens,
        score_rows=torch.from_numpy(score_rows if all_pairs else score_rows[:0]),
        words=Targets.of(word_rows[words], ids[words], word_group[words], groups),
        frames=Targets.of(frame_rows[hidden], hidden, frame_group[hidden], groups),
        decoder_ids=decoder_ids,
        decoder_pattern=Pattern.causal(decoder),
        decoder_to_memory=Pattern.full(decoder, matched),
        decoder_words=Targets.of(
            np.arange(decoder.tokens), decoder_labels, decoder.sequence.numpy() // group_pairs, groups
        ),
    )
