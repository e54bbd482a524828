"""Records to CBT batches. A video without captions still trains the visual objectives."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clips import draw_bag, draw_silent_clip
from datamodules.shards.stored import StoredRecord
from pipeline.layers.joining import all_pairs
from pipeline.layers.kernels.packing import pack
from pipeline.models.cbt.config import CBTData
from pipeline.models.common.base import Collator
from pipeline.models.common.pairs import Pairs
from pipeline.objectives.targets import Targets


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray
    video: np.ndarray
    masked_frames: np.ndarray
    turned: np.ndarray | None
    """One row's frames, `(window, size, size, 3)`, after `quarter_turns`."""
    quarter_turns: int


@dataclass(frozen=True)
class CBTBatch:
    video: Tensor
    pairs: Pairs
    """Every clip of each group with every text, as `(groups, clips, texts)`."""
    frame_group: Tensor
    masked_frames: Targets
    has_text: Tensor
    """bool `(groups, 1, texts)`."""
    own_texts: Targets
    """For each clip that has a text, that text's number in the group."""
    turned: Tensor | None
    quarter_turns: Targets


@dataclass(frozen=True)
class CBTCollator(Collator):
    data: CBTData

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        record, seconds = stored.checked_outline, self.data.min_clip_seconds
        clip = draw_bag(record, 1, seconds, rng)[0] if record.captions else draw_silent_clip(record, seconds, rng)
        if set(self.objectives) == {"rotation"}:  # It reads one row, so no more are decoded.
            moment = rng.uniform(clip.start, max(clip.start, clip.end))
            clip = clip._replace(start=moment, end=moment)
        (video,) = self.reader.read(stored, [(clip.start, clip.end)], rng)
        count = math.ceil(round(self.data.frame_mask_rate * len(video), 6)) if "mfm_nce" in self.objectives else 0
        turns, row = int(rng.integers(4)), rng.integers(len(video))
        turned = np.rot90(video[row], turns, (1, 2)) if "rotation" in self.objectives else None
        ids = self.tokenizer.sentence(clip.text, self.data.max_tokens)
        return Sample(ids, video, rng.permutation(len(video)) < count, turned, turns)

    def collate(self, groups: list[list[Sample]]) -> CBTBatch:
        samples, count, size = [sample for group in groups for sample in group], len(groups), len(groups[0])
        video, frames = pack([s.video for s in samples])
        masked, has_text = [s.masked_frames for s in samples], [len(s.ids) > 2 for s in samples]
        members = all_pairs(count, size)[::-1] if "align" in self.objectives else None
        turned = [s.turned for s in samples if s.turned is not None]
        return CBTBatch(
            video=video,
            pairs=Pairs.of([s.ids for s in samples], [len(s.video) for s in samples], members, np.concatenate(masked)),
            frame_group=frames.sequence // size,
            masked_frames=Targets.at(masked, None, count),
            has_text=torch.tensor(has_text).view(count, 1, size),
            own_texts=Targets.for_samples([n % size if has else None for n, has in enumerate(has_text)], count),
            turned=torch.from_numpy(np.ascontiguousarray(turned)) if turned else None,
            quarter_turns=Targets.for_samples([s.quarter_turns for s in samples], count),
        )
