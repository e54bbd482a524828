"""Records to VLM batches. All corruption and index arithmetic happens here, in loader workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clip_readers import read_views
from datamodules.batches.clips import Clip, span_of
from datamodules.batches.phases import Phases, in_phases
from datamodules.core.errors import BadSample
from datamodules.core.skimming import Outline
from datamodules.shards.stored import StoredRecord
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.packing import Packing
from pipeline.models.common.base import Collator
from pipeline.models.vlm.config import VLMData
from pipeline.objectives.corruption import DRAWS_A_TOKEN, Deferred, Draws, lengths_of, unjoined
from pipeline.objectives.masked_tokens import modality_rates
from pipeline.objectives.targets import Targets
from pipeline.tokenizer import TextTokenizer


@dataclass(frozen=True)
class Pair:
    """One clip and its text as `[CLS] words [SEP]`."""

    ids: np.ndarray
    masked_ids: np.ndarray
    selected_words: np.ndarray
    video: np.ndarray
    selected_frames: np.ndarray


@dataclass(eq=False)
class SampledPairs(Deferred[Pair]):
    tokenizer: TextTokenizer
    sentences: list[np.ndarray]
    videos: list[np.ndarray]
    rates: list[tuple[float, float]]
    """At which each pair's words and its frames are selected."""
    draws: list[np.ndarray]

    def corrupted(self) -> list[Pair]:
        return _JoinedPairs.corrupted([self]).split()


@dataclass(frozen=True)
class _JoinedPairs:
    """The arrays of many pairs, end to end."""

    ids: np.ndarray
    masked_ids: np.ndarray
    selected_words: np.ndarray
    selected_frames: np.ndarray
    text_lengths: np.ndarray
    videos: list[np.ndarray]

    @classmethod
    def of(cls, samples: Sequence[Sequence[Pair]]) -> _JoinedPairs:
        if all(type(sample) is SampledPairs and sample.is_untouched for sample in samples):
            return cls.corrupted(cast(list[SampledPairs], samples))
        rows = [(p.ids, p.masked_ids, p.selected_words, p.selected_frames, p.video) for s in samples for p in s]
        texts, masked, words, frames, videos = zip(*rows, strict=True)
        ids, masked_ids, selected_words, selected_frames = map(np.concatenate, (texts, masked, words, frames))
        return cls(ids, masked_ids, selected_words, selected_frames, lengths_of(texts), list(videos))

    @classmethod
    def corrupted(cls, samples: list[SampledPairs]) -> _JoinedPairs:
        sentences = [sentence for sample in samples for sentence in sample.sentences]
        videos = [video for sample in samples for video in sample.videos]
        values = [some for sample in samples for some in sample.draws]
        word_rates, frame_rates = np.array([rates for sample in samples for rates in sample.rates]).T
        ids, lengths = np.concatenate(sentences), lengths_of(sentences)
        draws = Draws(np.concatenate(values), lengths_of(values))
        masked_ids, words = draws.mask_words(ids, lengths, word_rates, samples[0].tokenizer)
        return cls(ids, masked_ids, words, draws.select_frames(lengths_of(videos), frame_rates), lengths, videos)

    def split(self) -> list[Pair]:
        ids, masked, words = (unjoined(a, self.text_lengths) for a in (self.ids, self.masked_ids, self.selected_words))
        frames = unjoined(self.selected_frames, lengths_of(self.videos))
        return list(map(Pair, ids, masked, words, map(np.copy, self.videos), frames))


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
class VLMCollator(Collator):
    data: VLMData

    @in_phases
    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Phases[Sequence[Pair]]:
        data, record = self.data, stored.checked_outline
        if not record.captions:
            raise BadSample("it has no captions")
        words_in = cache(self.tokenizer.count)
        targets = rng.integers(data.min_target_words, data.max_target_words + 1, data.clips_per_video)
        clips = [grow_clip(record, target, words_in, rng) for target in targets.tolist()]
        yield
        videos = read_views(self.reader, stored, [(clip.start, clip.end) for clip in clips], rng)
        yield
        return self._sampled([self.tokenizer.sentence(clip.text, data.max_tokens) for clip in clips], videos, rng)

    def corrupt(self, ids: np.ndarray, video: np.ndarray, rng: np.random.Generator) -> Pair:
        return self._sampled([ids], [video], rng)[0]

    def previewed(self, sample: Sequence[Pair]) -> list[Pair]:
        return list(sample)

    def collate(self, groups: list[list[Sequence[Pair]]]) -> VLMBatch:
        return _collate(_JoinedPairs.of([sample for group in groups for sample in group]), len(groups))

    def _sampled(self, sentences: list[np.ndarray], videos: list[np.ndarray], rng: np.random.Generator) -> SampledPairs:
        data, sampled = self.data, SampledPairs(self.tokenizer, sentences, videos, [], [])
        shares = data.word_mask_rate, data.frame_mask_rate, data.whole_text_rate, data.whole_video_rate
        for ids, video in zip(sentences, videos, strict=True):
            sampled.rates.append(modality_rates(*shares, rng))
            sampled.draws.append(rng.random(DRAWS_A_TOKEN * len(ids) + len(video)))
        return sampled


def grow_clip(record: Outline, target_words: int, words_in: Callable[[str], int], rng: np.random.Generator) -> Clip:
    """A random caption, grown to the left or right at random until it has `target_words` tokens.

    Only narration grows: it stops at an untimed caption, and steps over another wording of a span that it holds.
    """
    captions, duration = record.captions, record.duration
    first = last = int(rng.integers(len(captions)))
    own = captions[first]
    (start, end), text = span_of(own, duration), own.text
    taken, words = {(start, end)}, words_in(text)
    while words < target_words and own.start is not None:
        before = first > 0 and captions[first - 1].start is not None
        after = last + 1 < len(captions) and captions[last + 1].start is not None
        if not (before or after):
            break
        leftwards = _tosses_zero(rng) if before and after else before
        first, last = (first - 1, last) if leftwards else (first, last + 1)
        other = captions[first if leftwards else last]
        if (span := span_of(other, duration)) not in taken:
            taken.add(span)
            text = f"{other.text} {text}" if leftwards else f"{text} {other.text}"
            start, end = span[0] if span[0] < start else start, span[1] if span[1] > end else end
            words += words_in(other.text)
    return Clip(start, end, text)


def _tosses_zero(rng: np.random.Generator) -> bool:
    """`rng.integers(2) == 0` in a third of the time. Both read the top bit of the generator's next 32."""
    return rng.random(None, np.float32) < 0.5


def collate(pairs: list[Pair], groups: int) -> VLMBatch:
    return _collate(_JoinedPairs.of([pairs]), groups)


def _collate(pairs: _JoinedPairs, groups: int) -> VLMBatch:
    frame_counts, group_pairs = lengths_of(pairs.videos), len(pairs.videos) // groups
    text, frames = Packing.of(pairs.text_lengths), Packing.of(frame_counts)
    joint = Joint.of(pairs.text_lengths, frame_counts, np.ones(len(frame_counts)))
    words, hidden = np.flatnonzero(pairs.selected_words), np.flatnonzero(pairs.selected_frames)
    # One mean over both kinds of target, so a word and a frame weigh the same.
    targets = Targets.of(
        np.concatenate([joint.part_rows[0].numpy()[words], joint.part_rows[1].numpy()[hidden]]),
        np.concatenate([pairs.ids[words], hidden], dtype=np.int64),
        np.concatenate([text.sequence.numpy()[words], frames.sequence.numpy()[hidden]]) // group_pairs,
        groups,
    )
    return VLMBatch(
        torch.from_numpy(pairs.masked_ids),
        text,
        torch.from_numpy(np.concatenate(pairs.videos)),
        frames,
        frame_selected=torch.from_numpy(pairs.selected_frames),
        frame_group=torch.from_numpy(frames.sequence.numpy() // group_pairs),
        joint=joint,
        targets=targets,
        predicts_frame=torch.arange(len(targets)) >= len(words),
    )
