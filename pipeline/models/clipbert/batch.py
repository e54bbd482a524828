"""Records to ClipBERT batches. All corruption and index arithmetic happens here, in loader workers."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clips import distinct_clips
from datamodules.core.errors import BadSample
from datamodules.shards.stored import StoredRecord
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack
from pipeline.layers.transformer import Subset
from pipeline.models.clipbert.config import ClipBERTData
from pipeline.models.clipbert.reader import SparseReader
from pipeline.models.common.base import Collator
from pipeline.objectives.corruption import MaskedText, draw_mismatch, mask_words, mismatched_texts
from pipeline.objectives.targets import Targets


@dataclass(frozen=True)
class Sample:
    key: str
    clips: np.ndarray
    texts: list[MaskedText]
    mismatches: list[float | None]
    """For each text, the draw that swaps it for another video's."""
    cells: np.ndarray
    """The cells to keep, in order. A group keeps those of its first sample."""


@dataclass(frozen=True)
class ClipBERTBatch:
    """A pair is a text with a video. It has a sequence `[text; cells]` for each of that video's clips."""

    video: Tensor
    """uint8 `(clips, window, size, size, 3)`."""
    cells: Tensor
    """`(clips, kept cells)`, numbered row by row."""
    masked_ids: Tensor
    text: Packing
    joint: Joint
    kept: Subset
    """The texts' tokens, as no objective reads a cell's last state. The rows below count among these."""
    words: Targets
    first_rows: Tensor
    """`(pairs, clips of a video)`."""
    matches: Targets


@dataclass(frozen=True)
class ClipBERTCollator(Collator):
    data: ClipBERTData
    reader: SparseReader

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        data, spans = self.data, list(distinct_clips(stored.checked_outline).items())
        if not spans:
            raise BadSample("it has no captions")
        span, captions = spans[rng.integers(len(spans))]
        clips = self.reader.draw(stored, span, data.clips_per_video, rng)
        mask_rate = data.word_mask_rate if "mlm" in self.objectives else 0
        texts = []
        for number in np.resize(rng.permutation(len(captions)), data.captions_per_video):
            ids = self.tokenizer.sentence(captions[number], data.max_tokens)
            texts.append(MaskedText(ids, *mask_words(ids, mask_rate, self.tokenizer, rng)))
        mismatches = [draw_mismatch(data.mismatch_rate if "match" in self.objectives else 0, rng) for _ in texts]
        cells = np.sort(rng.permutation(self.model.grid_side(clips.shape[2]) ** 2)[: data.kept_cells])
        return Sample(stored.key, clips, texts, mismatches, cells)

    def collate(self, groups: list[list[Sample]]) -> ClipBERTBatch:
        samples = [sample for group in groups for sample in group]
        own = [text for sample in samples for text in sample.texts]
        draws = [draw for sample in samples for draw in sample.mismatches]
        chosen = mismatched_texts(draws, [sample.key for sample in samples for _ in sample.texts], len(groups))
        matched, texts = chosen == np.arange(len(own)), [own[number] for number in chosen]
        if not self.data.mlm_on_mismatched:
            # Their words stay masked, or a [MASK] would give the match away.
            texts = [replace(text, selected=text.selected & match) for text, match in zip(texts, matched, strict=True)]
        cells = np.stack([group[0].cells for group in groups for _ in group])
        return collate(np.stack([sample.clips for sample in samples]), cells, texts, matched, len(groups))


def collate(
    clips: np.ndarray, cells: np.ndarray, texts: list[MaskedText], matched: np.ndarray, groups: int
) -> ClipBERTBatch:
    """`clips` is `(videos, clips, ...)` and `cells` `(videos, kept cells)`. Each video takes an equal run of texts."""
    videos, clips_each = clips.shape[:2]
    text_of = np.repeat(np.arange(len(texts)), clips_each)
    clip_of = text_of // (len(texts) // videos) * clips_each + np.tile(np.arange(clips_each), len(texts))
    masked_ids, text = pack([one.masked_ids for one in texts])
    joint = Joint.of(text.lengths, np.full(videos * clips_each, cells.shape[1]), members=(text_of, clip_of))
    kept = Packing.of(text.lengths.numpy()[text_of])
    return ClipBERTBatch(
        video=torch.from_numpy(clips).flatten(0, 1),
        cells=torch.from_numpy(np.repeat(cells, clips_each, 0)),
        masked_ids=masked_ids,
        text=text,
        joint=joint,
        kept=Subset(joint.part_rows[0], AttentionMask.full(kept, joint.mask.keys)),
        words=Targets.at([texts[n].selected for n in text_of], [texts[n].ids for n in text_of], groups),
        first_rows=kept.offsets[:-1].long().view(len(texts), clips_each),
        matches=Targets.for_samples(matched, groups),
    )
