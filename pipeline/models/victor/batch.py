"""Records to VICTOR batches. One corrupted pair serves all objectives, and the key network gets it clean."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clips import draw_bag
from datamodules.shards.stored import StoredRecord
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import pack
from pipeline.models.common.base import Collator
from pipeline.models.common.pairs import Pairs
from pipeline.models.victor.config import VICTORData
from pipeline.objectives.corruption import mask_words, shuffle_frames, shuffle_sentence
from pipeline.objectives.targets import Targets


@dataclass(frozen=True)
class Sample:
    """The fields after `video` are by slot, once the sentence and the frames are shuffled."""

    video_number: int
    ids: np.ndarray
    video: np.ndarray
    corrupted_ids: np.ndarray
    selected_words: np.ndarray
    word_labels: np.ndarray
    segment_order: int | None
    masked_frames: np.ndarray
    shuffled_frames: np.ndarray
    frame_order: np.ndarray
    decoder_ids: np.ndarray


@dataclass(frozen=True)
class VICTORBatch:
    groups: int
    video_numbers: Tensor
    video: Tensor
    clean: Pairs
    corrupted: Pairs
    frame_order: Tensor
    """The clean frame that each slot of the corrupted clips holds."""
    words: Targets
    segment_orders: Targets
    masked_frames: Targets
    shuffled_frames: Targets
    decoder_ids: Tensor
    decoder_mask: AttentionMask
    decoder_to_memory: AttentionMask
    decoder_words: Targets


@dataclass(frozen=True)
class VICTORCollator(Collator):
    """An objective that is off leaves its input uncorrupted."""

    data: VICTORData

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        data, tokenizer = self.data, self.tokenizer
        (clip,) = draw_bag(stored.outline, 1, data.min_clip_seconds, rng)
        (video,) = self.reader.read(stored, [(clip.start, clip.end)], rng)
        ids = tokenizer.sentence(clip.text, data.max_tokens)

        masked_ids, selected = mask_words(ids, self._rate(data.word_mask_rate, "mlm", "lr"), tokenizer, rng)
        order, segment_order = shuffle_sentence(len(ids), self._rate(data.sentence_shuffle_rate, "som"), rng)
        draws = rng.random(len(video))  # Its two ends keep masked and shuffled frames apart.
        masked = draws < self._rate(data.frame_mask_rate, "intra_mfm", "inter_mfm")
        shuffled = draws >= 1 - self._rate(data.frame_shuffle_rate, "fom")
        return Sample(
            int.from_bytes(hashlib.sha256(stored.key.encode()).digest()[:7]),
            ids,
            video,
            masked_ids[order],
            selected[order],
            ids[order],
            segment_order,
            masked,
            shuffled,
            shuffle_frames(shuffled, rng),
            mask_words(ids[:-1], data.word_mask_rate, tokenizer, rng)[0],
        )

    def collate(self, groups: list[list[Sample]]) -> VICTORBatch:
        samples, count = [sample for group in groups for sample in group], len(groups)
        video, frames = pack([s.video for s in samples])
        lengths, masked = [len(s.video) for s in samples], [s.masked_frames for s in samples]
        corrupted = Pairs.of([s.corrupted_ids for s in samples], lengths, hidden=np.concatenate(masked))
        orders, labels = [s.frame_order for s in samples], [s.ids[1:] for s in samples]
        decoder_ids, decoder = pack([s.decoder_ids for s in samples])
        return VICTORBatch(
            groups=count,
            video_numbers=torch.tensor([s.video_number for s in samples]),
            video=video,
            clean=Pairs.of([s.ids for s in samples], lengths),
            corrupted=corrupted,
            frame_order=torch.from_numpy(np.concatenate(orders)) + frames.offsets[frames.sequence],
            words=Targets.at([s.selected_words for s in samples], [s.word_labels for s in samples], count),
            segment_orders=Targets.for_samples([s.segment_order for s in samples], count),
            masked_frames=Targets.at(masked, None, count),
            shuffled_frames=Targets.at([s.shuffled_frames for s in samples], orders, count),
            decoder_ids=decoder_ids,
            decoder_mask=AttentionMask.causal(decoder),
            decoder_to_memory=AttentionMask.full(decoder, corrupted.joint.mask.keys),
            decoder_words=Targets.at([np.ones(len(row), dtype=bool) for row in labels], labels, count),
        )

    def _rate(self, rate: float, *objectives: str) -> float:
        return rate if any(name in self.objectives for name in objectives) else 0.0
