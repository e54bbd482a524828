"""A model's own batch with the views of its added objectives beside it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from datamodules.batches.clip_readers import ClipReader
from datamodules.batches.clips import draw_bag
from datamodules.datamodule import BatchCollator
from datamodules.shards.stored import StoredRecord
from pipeline.config.added import AddedConfig
from pipeline.layers.kernels.packing import pack
from pipeline.models.common.added.categories import Categories, shares_of
from pipeline.models.common.added.matching import MatchingView
from pipeline.models.common.added.objectives import CATEGORY, HEADS, Pair, View
from pipeline.models.common.downstream import Downstream, Seen
from pipeline.models.common.pairs import Pairs
from pipeline.tokenizer import TextTokenizer


@dataclass(frozen=True)
class WithAdded:
    own: Any
    """None in a step that has none of the model's own objectives."""
    added: tuple[str, ...]
    video: Tensor
    clean: Pairs
    views: dict[str, View]
    matching: MatchingView | None = None


@dataclass(frozen=True)
class _Sample:
    own: Any
    video: np.ndarray
    pair: Pair
    draws: dict[str, Any]
    matched: tuple[str, Seen] | None = None


@dataclass(frozen=True)
class AddingCollator:
    own: BatchCollator[Any, Any] | None
    config: AddedConfig
    tokenizer: TextTokenizer
    reader: ClipReader
    max_tokens: int
    objectives: tuple[str, ...]
    categories: Categories = field(default_factory=dict)
    downstream: Downstream | None = None
    """For the objectives that match, which also need all the streams that the model reads."""

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> _Sample:
        # The model's own draws come first, so adding an objective leaves them as they were.
        own = self.own.sample(stored, rng) if self.own else None
        (clip,) = draw_bag(stored.outline, 1, self.config.min_clip_seconds, rng)
        (read,) = self.reader.read(stored, [(clip.start, clip.end)], rng)
        video = (seen := Seen(read, np.empty((0, 2)))).video
        shares = shares_of(stored.record, self.categories) if CATEGORY in self.objectives else None
        pair = Pair(stored.key, self.tokenizer.sentence(clip.text, self.max_tokens), len(video), shares)
        draws = {n: HEADS[n].draw(pair, self.config, self.tokenizer, rng) for n in self.objectives if n in HEADS}
        return _Sample(own, video, pair, draws, (clip.text, seen) if self.downstream else None)

    def previewed(self, sample: _Sample) -> _Sample:
        return replace(sample, own=getattr(self.own, "previewed", lambda same: same)(sample.own), matched=None)

    def collate(self, groups: list[list[_Sample]]) -> WithAdded:
        samples = [sample for group in groups for sample in group]
        pairs = [sample.pair for sample in samples]
        return WithAdded(
            self.own.collate([[sample.own for sample in group] for group in groups]) if self.own else None,
            self.objectives,
            pack([sample.video for sample in samples])[0],
            Pairs.of([pair.ids for pair in pairs], [pair.frames for pair in pairs]),
            {n: HEADS[n].view(pairs, [s.draws[n] for s in samples], len(groups)) for n in samples[0].draws},
            self._matching(samples, len(groups)),
        )

    def _matching(self, samples: list[_Sample], groups: int) -> MatchingView | None:
        if self.downstream is None:
            return None
        texts, seen = zip(*(sample.matched for sample in samples if sample.matched), strict=True)
        return MatchingView.of(self.downstream, self.objectives, texts, seen, groups, self.config.hard_negatives)
