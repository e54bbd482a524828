"""Records to ActBERT batches. All corruption and index arithmetic happens here, in loader workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clips import draw_bag
from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from datamodules.shards.stored import StoredRecord
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack
from pipeline.models.actbert.config import ActBERTData, GlobalRegion
from pipeline.models.actbert.layout import Tangle
from pipeline.models.actbert.reader import RegionClipReader
from pipeline.models.common.base import Collator
from pipeline.objectives.corruption import draw_mismatch, mask_words, mismatched_texts, select_frames
from pipeline.objectives.targets import Targets
from pipeline.streams.regions import Regions

WHOLE_FRAME = (0.0, 0.0, 1.0, 1.0, 1.0)
_HIDDEN_SHARE = 0.9
"""Of the selected actions and regions. The rest are predicted from their own features."""
_NO_VERB = -1


@dataclass(frozen=True)
class Sample:
    key: str
    ids: np.ndarray
    masked_ids: np.ndarray
    selected_words: np.ndarray
    video: np.ndarray
    action_labels: np.ndarray
    selected_actions: np.ndarray
    hidden_actions: np.ndarray
    regions: Regions
    selected_regions: np.ndarray
    hidden_regions: np.ndarray
    mismatch: float | None


@dataclass(frozen=True)
class RegionInputs:
    """Each clip's global region, then its detected ones."""

    features: Tensor
    boxes: Tensor
    packing: Packing

    @classmethod
    def of(
        cls, clips: Sequence[Regions], hidden: Sequence[np.ndarray] | None = None, mean_of: GlobalRegion = "shown"
    ) -> RegionInputs:
        features, boxes = [], []
        for number, regions in enumerate(clips):
            shown = np.ones(len(regions.boxes), dtype=bool) if hidden is None else ~hidden[number]
            seen = regions.features * shown[:, None]
            # A mean that took in a hidden region would give its feature away.
            counted = shown.sum() if mean_of == "shown" else len(shown)
            features.append(np.vstack([seen.sum(0) / max(1, counted), seen], dtype=np.float32))
            boxes.append(np.vstack([WHOLE_FRAME, regions.boxes], dtype=np.float32))
        return cls(pack(features)[0], *pack(boxes))


@dataclass(frozen=True)
class ActBERTBatch:
    ids: Tensor
    """Each text that some pair uses, once."""
    text: AttentionMask
    video: Tensor
    frames: Packing
    hidden_actions: Tensor
    """bool `(frames, 1)`."""
    regions: RegionInputs
    tangle: Tangle
    words: Targets
    actions: Targets
    objects: Targets
    detected: Tensor
    """`(objects, classes)`: the detector's distribution for each selected region."""
    matches: Targets
    """Class 0 is a matched pair."""


@dataclass(frozen=True)
class ActBERTCollator(Collator):
    data: ActBERTData
    reader: RegionClipReader  # type: ignore[assignment]

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        data = self.data
        ((start, end, text),) = draw_bag(stored.outline, 1, data.min_clip_seconds, rng)
        (clip,) = replace(self.reader, data=data).read(stored, [(start, end)], rng)
        ids = self.tokenizer.sentence(text, data.max_tokens)
        labels = np.full(len(clip.video), _NO_VERB)
        if "mam" in self.objectives:
            labels[:] = [self._label(verbs, rng) for verbs in self.reader.verbs_by_row(stored, (start, end))]
        return Sample(
            stored.key,
            ids,
            *mask_words(ids, self._rate("mlm", data.word_mask_rate), self.tokenizer, rng),
            clip.video,
            labels,
            *_select(len(clip.video), self._rate("mam", data.action_mask_rate), rng),
            clip.regions,
            *_select(len(clip.regions.boxes), self._rate("mom", data.region_mask_rate), rng),
            draw_mismatch(self._rate("match", data.mismatch_rate), rng),
        )

    def collate(self, groups: list[list[Sample]]) -> ActBERTBatch:
        samples, count = [sample for group in groups for sample in group], len(groups)
        own = np.arange(len(samples))
        source = mismatched_texts([s.mismatch for s in samples], [s.key for s in samples], count)
        used, text_of = np.unique(source, return_inverse=True)
        ids, text = pack([samples[number].masked_ids for number in used])
        video, frames = pack([sample.video for sample in samples])
        regions = RegionInputs.of(
            [s.regions for s in samples], [s.hidden_regions for s in samples], self.data.global_region
        )
        # A mismatched text is masked even if it predicts no words, or masks would give the match away.
        predicts = (source == own) | self.data.mlm_on_mismatched
        words = [samples[number].selected_words & predicts[pair] for pair, number in enumerate(source)]
        actions = [sample.selected_actions & (sample.action_labels != _NO_VERB) for sample in samples]
        return ActBERTBatch(
            ids=ids,
            text=AttentionMask.full(text),
            video=video,
            frames=frames,
            hidden_actions=torch.from_numpy(np.concatenate([sample.hidden_actions for sample in samples])[:, None]),
            regions=regions,
            tangle=Tangle.of(text, frames, regions.packing, torch.from_numpy(text_of), torch.from_numpy(own)),
            words=Targets.at(words, [samples[number].ids for number in source], count),
            actions=Targets.at(actions, [sample.action_labels for sample in samples], count),
            objects=Targets.at([np.append(False, sample.selected_regions) for sample in samples], None, count),
            detected=torch.from_numpy(np.concatenate([s.regions.classes[s.selected_regions] for s in samples])),
            matches=Targets.for_samples(source != own, count),
        )

    def _rate(self, objective: str, rate: float) -> float:
        return rate if objective in self.objectives else 0.0

    def _label(self, verbs: list[str], rng: np.random.Generator) -> int:
        known = [self._classes[verb] for verb in verbs if verb in self._classes]
        if not known:
            return _NO_VERB
        return known[0 if self.data.action_label == "commonest" else rng.integers(len(known))]

    @lazy
    def _classes(self) -> dict[str, int]:
        if self.model.verbs is None:
            raise UserError(
                "the saved weights were trained without action labels and list no verbs, so mam has no classes; "
                "add --stages.all.objectives.mam 0, or train a new model"
            )
        return {verb: number for number, verb in enumerate(self.model.verbs)}


def _select(count: int, rate: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Which are to be predicted, and which of those have their features zeroed."""
    selected = select_frames(count, rate, rng)
    return selected, selected & (rng.random(count) < _HIDDEN_SHARE)
