"""Records to DeCEMBERT batches. A sequence is `frames; dense captions; [CLS] ASR captions; task name`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clips import Clip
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
    task_tokens: int = 0
    """How many of the narration's last tokens are the task name."""

    def narration_from(self, other: Sample) -> MaskedText:
        """The other's captions with this one's task name. The other's name would give a mismatch away."""
        if other is self:
            return self.narration
        theirs, own = other.narration, self.narration
        captions, task = slice(len(theirs.ids) - other.task_tokens), slice(len(own.ids) - self.task_tokens, None)
        sides = (theirs.ids, own.ids), (theirs.masked_ids, own.masked_ids), (theirs.selected, own.selected)
        return MaskedText(*(np.concatenate([first[captions], second[task]]) for first, second in sides))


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
        window, reader = draw_window(record, data, rng), replace(self.reader, data=data)
        (clip,) = reader.read(stored, [window.span], rng)
        task = self._task_name(record.labels)
        narration, words = self._narration(window.captions, task, rng)
        if len(words) == 1:
            captions = np.array_split(words[0], 3)  # With no neighbours, its thirds stand for the three captions.
        else:
            captions = [words[0][:0], *words, words[0][:0]][window.centre : window.centre + 3]
        centre = window.captions[window.centre]
        focus = Focus(reader.frames_within((centre.start, centre.end), window.span, record.duration), captions)

        mismatch, elsewhere = draw_mismatch(data.mismatch_rate if "match" in self.objectives else 0, rng), None
        if mismatch is not None and window.elsewhere and rng.random() < data.same_video_rate:
            mismatch, elsewhere = None, self._narration(window.elsewhere, task, rng)[0]
        ids = clip.dense_ids(self.tokenizer)
        dense = self._masked(ids, np.flatnonzero(ids != self.tokenizer.sep_id), rng)
        return Sample(stored.key, clip.video, dense, narration, focus, mismatch, elsewhere, len(task))

    def collate(self, groups: list[list[Sample]]) -> DeCEMBERTBatch:
        samples = [sample for group in groups for sample in group]
        own = np.arange(len(samples))
        text_of = mismatched_texts([s.mismatch for s in samples], [s.key for s in samples], len(groups))
        matched = (text_of == own) & np.array([sample.elsewhere is None for sample in samples])
        narration = [s.elsewhere or s.narration_from(samples[n]) for s, n in zip(samples, text_of, strict=True)]
        video, frames = pack([sample.video for sample in samples])
        counts, dense = [len(s.video) for s in samples], [s.dense.masked_ids for s in samples]
        sequences = Sequences.of(counts, dense, [text.masked_ids for text in narration], own)

        # Mismatched pairs are masked even if they predict no words, or masks would give the match away.
        selected, labels, focuses = [], [], []
        for sample, text, is_matched in zip(samples, narration, matched, strict=True):
            no_words = np.zeros(len(sample.video), dtype=bool)
            predicts = is_matched or self.data.mlm_on_mismatched
            selected.append(np.concatenate([no_words, sample.dense.selected, text.selected]) & predicts)
            labels.append(np.concatenate([no_words, sample.dense.ids, text.ids]))
            captions = [words + len(sample.video) + len(sample.dense.ids) for words in sample.focus.captions]
            focuses.append(Focus(sample.focus.frames, captions) if is_matched else None)
        blocks = None
        if "constrained_attention" in self.objectives:
            blocks = AttentionBlocks.of(focuses, sequences.joint.mask.keys, len(groups))
        words, matches = Targets.at(selected, labels, len(groups)), Targets.for_samples(matched, len(groups))
        return DeCEMBERTBatch(video, AttentionMask.full(frames), sequences, words, matches, blocks)

    def _task_name(self, labels: Mapping[str, object]) -> np.ndarray:
        """`words [SEP]`, or nothing."""
        if not self.data.task_label or (task := labels.get(self.data.task_label)) in (None, ""):
            return np.zeros(0, dtype=np.int64)
        return self.tokenizer.sentence(str(task), self.data.caption_tokens + 1)[1:]

    def _narration(
        self, captions: list[Clip], task: np.ndarray, rng: np.random.Generator
    ) -> tuple[MaskedText, list[np.ndarray]]:
        """`[CLS]`, then `words [SEP]` for each caption and the task name; and where each caption's words lie."""
        data, tokenizer = self.data, self.tokenizer
        most = data.max_tokens if len(captions) == 1 else data.caption_tokens + 1
        texts = without_repeats([caption.text for caption in captions], data.repeats_cut_from)
        parts = [tokenizer.sentence(text, most)[1:] for text in texts]
        ends = np.cumsum([len(part) for part in parts])
        words = [np.arange(end - len(part) + 1, end) for part, end in zip(parts, ends, strict=True)]
        ids = np.concatenate([np.array([tokenizer.cls_id]), *parts, task])
        maskable = [*words, np.arange(ends[-1] + 1, len(ids) - 1)] if data.mask_task else words
        return self._masked(ids, np.concatenate(maskable), rng), words

    def _masked(self, ids: np.ndarray, words: np.ndarray, rng: np.random.Generator) -> MaskedText:
        selected, tokenizer = np.zeros(len(ids), dtype=bool), self.tokenizer
        selected[words] = rng.random(len(words)) < (self.data.word_mask_rate if "mlm" in self.objectives else 0)
        if self.data.always_mask:
            return MaskedText(ids, np.where(selected, tokenizer.mask_id, ids), selected)
        return MaskedText(ids, corrupt_tokens(ids, selected, tokenizer.mask_id, range(tokenizer.size), rng), selected)
