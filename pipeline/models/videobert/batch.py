"""Records to VideoBERT batches: up to three sequences each, for the text-only, video-only and joint regimes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clips import Clip, clip_of, draw_silent_clip
from datamodules.core.skimming import Outline
from datamodules.shards.stored import StoredRecord
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack
from pipeline.layers.transformer import Subset
from pipeline.models.common.base import Collator
from pipeline.models.videobert.config import VideoBERTData
from pipeline.objectives.corruption import corrupt_tokens, draw_mismatch, mask_words, mismatched_texts, select_frames
from pipeline.objectives.targets import Targets

SEPARATOR, OWN_FRAME = -1, -2
"""Ids that the network fills in: that of `[>]`, and the visual word of the token's frame. Below those, `-3 - n`
stands for visual word n."""


@dataclass(frozen=True)
class Sample:
    key: str
    ids: np.ndarray
    masked_ids: np.ndarray
    selected_words: np.ndarray
    video: np.ndarray
    visual_ids: np.ndarray
    selected_frames: np.ndarray
    mismatch: float | None
    other_time: np.ndarray | None
    """The masked sentence of another time in this video, if that is to be its mismatched text."""


@dataclass(frozen=True)
class VideoBERTBatch:
    video: Tensor
    ids: Tensor
    types: Tensor
    frame_rows: Tensor
    """Each token's row of `video`, where it has one."""
    mask: AttentionMask
    kept: Subset
    """First tokens and masked ones. The targets' rows count these."""
    words: Targets
    frames: Targets
    """Its labels are rows of `video`."""
    matches: Targets


class _Sequence(NamedTuple):
    regime: str
    group: int
    ids: np.ndarray
    types: np.ndarray
    frame_rows: np.ndarray
    predicted: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class VideoBERTCollator(Collator):
    data: VideoBERTData

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        data, tokenizer, record = self.data, self.tokenizer, stored.checked_outline
        clip = self._segment(record, rng)
        (video,) = self.reader.read(stored, [(clip.start, clip.end)], rng)
        stride = int(rng.integers(1, data.max_stride + 1))
        video = video[rng.integers(min(stride, len(video))) :: stride]
        selected = select_frames(len(video), data.frame_mask_rate, rng)
        visual_words = range(OWN_FRAME - self.model.visual_words, OWN_FRAME)
        visual_ids = corrupt_tokens(np.full(len(video), OWN_FRAME), selected, tokenizer.mask_id, visual_words, rng)
        ids = tokenizer.sentence(clip.text, data.max_tokens)
        masked_ids, selected_words = mask_words(ids, data.word_mask_rate, tokenizer, rng)

        mismatch, other_time = draw_mismatch(data.mismatch_rate, rng), None
        clips = (clip_of(caption, record.duration) for caption in record.captions)
        elsewhere = [c.text for c in clips if (c.end <= clip.start or c.start >= clip.end) and c.text not in clip.text]
        if mismatch is not None and elsewhere and rng.random() < data.same_video_rate:
            other = tokenizer.sentence(elsewhere[rng.integers(len(elsewhere))], data.max_tokens)
            other_time = mask_words(other, data.word_mask_rate, tokenizer, rng)[0]
        return Sample(stored.key, ids, masked_ids, selected_words, video, visual_ids, selected, mismatch, other_time)

    def collate(self, groups: list[list[Sample]]) -> VideoBERTBatch:
        samples = [sample for group in groups for sample in group]
        video, frames = pack([sample.video for sample in samples])
        text_of = mismatched_texts([s.mismatch for s in samples], [s.key for s in samples], len(groups))
        sequences = []
        for number, (sample, first_row) in enumerate(zip(samples, frames.offsets.tolist(), strict=False)):
            other = sample.other_time
            text = samples[text_of[number]].masked_ids if other is None else other
            aligned = other is None and text_of[number] == number
            sequences += self._sequences(sample, number // len(groups[0]), first_row, text, aligned)

        ids, tokens = pack([sequence.ids for sequence in sequences])
        kept_flags = [(np.arange(len(s.ids)) == 0) | s.predicted for s in sequences]
        kept_lengths = [int(flags.sum()) for flags in kept_flags]
        kept = np.flatnonzero(np.concatenate(kept_flags))
        predicted, labels = (np.concatenate([getattr(s, f) for s in sequences])[kept] for f in ("predicted", "labels"))
        regime, group = (np.repeat([getattr(s, f) for s in sequences], kept_lengths) for f in ("regime", "group"))

        def targets(name: str) -> Targets:
            rows = np.flatnonzero(predicted & (regime == name))
            return Targets.of(rows, labels[rows], group[rows], len(groups))

        return VideoBERTBatch(
            video=video,
            ids=ids,
            types=torch.from_numpy(np.concatenate([sequence.types for sequence in sequences])),
            frame_rows=torch.from_numpy(np.concatenate([sequence.frame_rows for sequence in sequences])),
            mask=AttentionMask.full(tokens),
            kept=Subset(torch.from_numpy(kept), AttentionMask.full(Packing.of(kept_lengths), tokens)),
            words=targets("mlm"),
            frames=targets("mfm_ce"),
            matches=targets("match"),
        )

    def _segment(self, record: Outline, rng: np.random.Generator) -> Clip:
        """A sentence, merged at random with those that follow it."""
        captions = record.captions
        if not captions:
            return draw_silent_clip(record, self.data.silent_clip_seconds, rng)
        first = int(rng.integers(len(captions)))
        clip = clip_of(captions[first], record.duration)
        for caption in captions[first + 1 :]:
            following = clip_of(caption, record.duration)
            if following.start <= clip.start or rng.random() >= self.data.merge_rate:
                break  # A caption that starts no later is another wording, not the next sentence.
            clip = Clip(clip.start, max(clip.end, following.end), f"{clip.text} {following.text}")
        return clip

    def _sequences(
        self, sample: Sample, group: int, first_row: int, text: np.ndarray, aligned: bool
    ) -> list[_Sequence]:
        def laid_out(regime: str, lead: np.ndarray, visual_ids: np.ndarray) -> _Sequence:
            ids = np.concatenate([lead, visual_ids, sample.ids[-1:]])
            slots = np.arange(len(ids)) - len(lead)
            types = (slots >= 0).astype(np.int64) * bool(len(visual_ids))
            rows = first_row + slots.clip(0, len(sample.video) - 1)
            return _Sequence(regime, group, ids, types, rows, np.zeros(len(ids), dtype=bool), rows)

        sequences = []
        if "mlm" in self.objectives:
            alone = laid_out("mlm", sample.masked_ids[:-1], sample.visual_ids[:0])
            sequences.append(alone._replace(predicted=sample.selected_words, labels=sample.ids))
        if "mfm_ce" in self.objectives:
            alone = laid_out("mfm_ce", sample.ids[:1], sample.visual_ids)
            sequences.append(alone._replace(predicted=np.pad(sample.selected_frames, 1)))
        if "match" in self.objectives:
            both = laid_out("match", np.append(text[:-1], SEPARATOR), sample.visual_ids)
            both.predicted[0] = len(sample.ids) > 2 and len(text) > 2  # Without words there is nothing to align.
            sequences.append(both._replace(labels=np.full(len(both.ids), int(aligned))))
        return sequences
