"""Records to DeCEMBERT batches. A sequence is `frames; dense captions; [CLS] ASR captions; task name`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clips import Clip
from datamodules.core.record import Record
from datamodules.shards.stored import StoredRecord
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import pack, ranges
from pipeline.models.common.base import Collator
from pipeline.models.decembert.config import DeCEMBERTData
from pipeline.models.decembert.narration import draw_window, without_repeats
from pipeline.models.decembert.reader import DescribedClipReader
from pipeline.objectives.constrained_attention import AttentionBlocks, Focus
from pipeline.objectives.corruption import MaskedText, corrupt_tokens, draw_mismatch, mismatched_texts
from pipeline.objectives.targets import Targets

DENSE_TYPE, NARRATION_TYPE = 0, 1


@dataclass(frozen=True)
class Sample:
    key: str
    video: np.ndarray
    dense: MaskedText
    narration: MaskedText
    focus: Focus
    """Its captions' places count from the narration's `[CLS]`."""
    mismatch: float | None
    """If it is to get another video's narration, the number that picks one."""
    elsewhere: MaskedText | None
    """If it is to get another window of its own video, that one."""


@dataclass(frozen=True)
class Sequences:
    """Frames and dense captions are listed once for each clip, and narration once for each sequence."""

    ids: Tensor
    """All dense captions, then all narration."""
    positions: Tensor
    types: Tensor
    joint: Joint
    """Its parts are the frames, the dense captions and the narration."""

    @classmethod
    def of(
        cls, frame_counts: Sequence[int], dense: list[np.ndarray], narration: list[np.ndarray], clip_of: np.ndarray
    ) -> Sequences:
        frames = np.array(frame_counts)
        dense_lengths, lengths = (np.array([len(ids) for ids in texts]) for texts in (dense, narration))
        # MaskedText positions go on from the clip's last frame.
        positions = [ranges(frames, dense_lengths), ranges((frames + dense_lengths)[clip_of], lengths)]
        return cls(
            torch.from_numpy(np.concatenate([*dense, *narration])),
            torch.from_numpy(np.concatenate(positions)),
            torch.from_numpy(np.repeat([DENSE_TYPE, NARRATION_TYPE], [dense_lengths.sum(), lengths.sum()])),
            Joint.of(frames, dense_lengths, lengths, members=(clip_of, clip_of, np.arange(len(narration)))),
        )


@dataclass(frozen=True)
class DeCEMBERTBatch:
    video: Tensor
    frames: AttentionMask
    sequences: Sequences
    words: Targets
    matches: Targets
    """Class 1 is a matched pair."""
    blocks: AttentionBlocks | None


@dataclass(frozen=True)
class DeCEMBERTCollator(Collator):
    data: DeCEMBERTData
    reader: DescribedClipReader  # type: ignore[assignment]

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        data, record = self.data, stored.record
        window = draw_window(record, data, rng)
        (clip,) = replace(self.reader, data=data).read(stored, [window.span], rng)
        narration, words = self._narration(window.captions, record, rng)
        if len(words) == 1:
            captions = np.array_split(words[0], 3)  # With no neighbours, its thirds stand for the three captions.
        else:
            captions = [words[0][:0], *words, words[0][:0]][window.centre : window.centre + 3]
        centre = window.captions[window.centre]
        focus = Focus(self.reader.frames_within((centre.start, centre.end), window.span, record.duration), captions)

        mismatch, elsewhere = draw_mismatch(data.mismatch_rate if "match" in self.objectives else 0, rng), None
        if mismatch is not None and window.elsewhere and rng.random() < data.same_video_rate:
            mismatch, elsewhere = None, self._narration(window.elsewhere, record, rng)[0]
        ids = clip.dense_ids(self.tokenizer)
        dense = self._masked(ids, np.flatnonzero(ids != self.tokenizer.sep_id), rng)
        return Sample(stored.key, clip.video, dense, narration, focus, mismatch, elsewhere)

    def collate(self, groups: list[list[Sample]]) -> DeCEMBERTBatch:
        samples = [sample for group in groups for sample in group]
        own = np.arange(len(samples))
        text_of = mismatched_texts([s.mismatch for s in samples], [s.key for s in samples], len(groups))
        matched = (text_of == own) & np.array([sample.elsewhere is None for sample in samples])
        narration = [s.elsewhere or samples[number].narration for s, number in zip(samples, text_of, strict=True)]
        video, frames = pack([sample.video for sample in samples])
        counts, dense = [len(s.video) for s in samples], [s.dense.masked_ids for s in samples]
        sequences = Sequences.of(counts, dense, [text.masked_ids for text in narration], own)

        # Mismatched pairs are masked like the rest, or masks would give the match away, but predict no words.
        selected, labels, focuses = [], [], []
        for sample, text, is_matched in zip(samples, narration, matched, strict=True):
            no_words = np.zeros(len(sample.video), dtype=bool)
            selected.append(np.concatenate([no_words, sample.dense.selected, text.selected]) & is_matched)
            labels.append(np.concatenate([no_words, sample.dense.ids, text.ids]))
            captions = [words + len(sample.video) + len(sample.dense.ids) for words in sample.focus.captions]
            focuses.append(Focus(sample.focus.frames, captions) if is_matched else None)
        blocks = None
        if "constrained_attention" in self.objectives:
            blocks = AttentionBlocks.of(focuses, sequences.joint.mask.keys, len(groups))
        words, matches = Targets.at(selected, labels, len(groups)), Targets.for_samples(matched, len(groups))
        return DeCEMBERTBatch(video, AttentionMask.full(frames), sequences, words, matches, blocks)

    def _narration(
        self, captions: list[Clip], record: Record, rng: np.random.Generator
    ) -> tuple[MaskedText, list[np.ndarray]]:
        """`[CLS]`, then `words [SEP]` for each caption and the task name; and where each caption's words lie."""
        data, tokenizer = self.data, self.tokenizer
        most = data.max_tokens if len(captions) == 1 else data.caption_tokens + 1
        parts = [tokenizer.sentence(text, most)[1:] for text in without_repeats([c.text for c in captions])]
        ends = np.cumsum([len(part) for part in parts])
        words = [np.arange(end - len(part) + 1, end) for part, end in zip(parts, ends, strict=True)]
        if data.task_label and (task := record.labels.get(data.task_label)) not in (None, ""):
            parts.append(tokenizer.sentence(str(task), data.caption_tokens + 1)[1:])
        return self._masked(np.concatenate([np.array([tokenizer.cls_id]), *parts]), np.concatenate(words), rng), words

    def _masked(self, ids: np.ndarray, words: np.ndarray, rng: np.random.Generator) -> MaskedText:
        selected, tokenizer = np.zeros(len(ids), dtype=bool), self.tokenizer
        selected[words] = rng.random(len(words)) < (self.data.word_mask_rate if "mlm" in self.objectives else 0)
        return MaskedText(ids, corrupt_tokens(ids, selected, tokenizer.mask_id, range(tokenizer.size), rng), selected)
