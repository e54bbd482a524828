"""Records to VLM batches. All corruption and index arithmetic happens here, in loader workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from datamodules.clips import Clip, clip_of
from datamodules.errors import BadSample
from datamodules.record import Record
from datamodules.shards.stored import StoredRecord
from pipeline.layers.joining import Joint
from pipeline.layers.packing import Packing, pack
from pipeline.models.base import Builder
from pipeline.models.vlm.config import VLMData
from pipeline.objectives.corruption import mask_words, select_frames
from pipeline.objectives.masked_tokens import modality_rates
from pipeline.objectives.targets import Targets


@dataclass(frozen=True)
class Pair:
    """One clip and its text as `[CLS] words [SEP]`."""

    ids: np.ndarray
    masked_ids: np.ndarray
    selected_words: np.ndarray
    video: np.ndarray
    selected_frames: np.ndarray


@dataclass(frozen=True)
class VLMBatch:
    masked_ids: Tensor
    text: Packing
    video: Tensor
    """fp16 `(frames, features)`, or uint8 `(frames, window, size, size, 3)` for a backbone."""
    frames: Packing
    frame_selected: Tensor
    frame_group: Tensor
    joint: Joint
    """Its parts are the texts, the frames, and the separators that close the frames."""
    targets: Targets
    """The selected words and then the selected frames. A frame's label is its row."""
    predicts_frame: Tensor


@dataclass(frozen=True)
class VLMBuilder(Builder):
    data: VLMData

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> list[Pair]:
        data, record = self.data, stored.record
        if not record.captions:
            raise BadSample("it has no captions")

        @cache
        def words_in(text: str) -> int:
            return len(self.tokenizer.sentence(text, data.max_target_words + 2)) - 2

        targets = rng.integers(data.min_target_words, data.max_target_words + 1, data.clips_per_video)
        clips = [grow_clip(record, int(target), words_in, rng) for target in targets]
        videos = self.reader.read(stored, [(clip.start, clip.end) for clip in clips], rng)
        sentences = [self.tokenizer.sentence(clip.text, data.max_tokens) for clip in clips]
        return [self.corrupt(ids, video, rng) for ids, video in zip(sentences, videos, strict=True)]

    def corrupt(self, ids: np.ndarray, video: np.ndarray, rng: np.random.Generator) -> Pair:
        data = self.data
        word_rate, frame_rate = modality_rates(
            data.word_mask_rate, data.frame_mask_rate, data.whole_text_rate, data.whole_video_rate, rng
        )
        masked_ids, selected_words = mask_words(ids, word_rate, self.tokenizer, rng)
        return Pair(ids, masked_ids, selected_words, video, select_frames(len(video), frame_rate, rng))

    def collate(self, groups: list[list[list[Pair]]]) -> VLMBatch:
        return collate([pair for group in groups for sample in group for pair in sample], len(groups))


def grow_clip(record: Record, target_words: int, words_in: Callable[[str], int], rng: np.random.Generator) -> Clip:
    """A random caption, grown to the left or right at random until it has `target_words` tokens.

    Only narration grows: it stops at an untimed caption, and steps over another wording of a span that it holds.
    """
    captions = record.captions
    first = last = int(rng.integers(len(captions)))
    start, end, text = clip_of(captions[first], record.duration)
    taken, words = {(start, end)}, words_in(text)
    while words < target_words and captions[first].start is not None:
        options = [n for n in (first - 1, last + 1) if 0 <= n < len(captions) and captions[n].start is not None]
        if not options:
            break
        number = options[rng.integers(len(options))]
        other = clip_of(captions[number], record.duration)
        if (other.start, other.end) not in taken:
            taken.add((other.start, other.end))
            text = f"{other.text} {text}" if number < first else f"{text} {other.text}"
            start, end, words = min(start, other.start), max(end, other.end), words + words_in(other.text)
        first, last = min(first, number), max(last, number)
    return Clip(start, end, text)


def collate(pairs: list[Pair], groups: int) -> VLMBatch:
    masked_ids, text = pack([pair.masked_ids for pair in pairs])
    video, frames = pack([pair.video for pair in pairs])
    joint = Joint.of(text.lengths, frames.lengths, np.ones(len(pairs)))
    words = Targets.at([pair.selected_words for pair in pairs], [pair.ids for pair in pairs], groups)
    hidden = Targets.at([pair.selected_frames for pair in pairs], None, groups)
    # One mean over both kinds of target, so a word and a frame weigh the same.
    targets = Targets.of(
        torch.cat([joint.part_rows[0][words.rows], joint.part_rows[1][hidden.rows]]).numpy(),
        torch.cat([words.labels, hidden.labels]).numpy(),
        torch.cat([words.group, hidden.group]).numpy(),
        groups,
    )
    return VLMBatch(
        masked_ids,
        text,
        video,
        frames,
        frame_selected=torch.from_numpy(np.concatenate([pair.selected_frames for pair in pairs])),
        frame_group=frames.sequence // (len(pairs) // groups),
        joint=joint,
        targets=targets,
        predicts_frame=torch.arange(len(targets)) >= len(words),
    )
