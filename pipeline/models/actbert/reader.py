"""A clip's action features with its regions and, for training only, the verbs that label the actions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.batches.clip_readers import FeatureReader, FrameReader, Span
from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.models.actbert.config import ActBERTData
from pipeline.streams.regions import RegionReader, Regions
from pipeline.streams.texts import TextReader, open_texts


@dataclass(frozen=True)
class ClipWithRegions:
    video: np.ndarray
    regions: Regions

    @property
    def nbytes(self) -> int:
        return self.video.nbytes + self.regions.nbytes


@dataclass(frozen=True)
class RegionClipReader:
    video: FeatureReader | FrameReader
    regions: RegionReader
    shards: ShardSet
    data: ActBERTData

    def read(
        self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None
    ) -> list[ClipWithRegions]:
        """Nothing here comes from a caption, so evaluation gives the model nothing of the answer."""
        return [
            ClipWithRegions(video, self.regions.read(stored, span, self.data.max_regions))
            for span, video in zip(spans, self.video.read(stored, spans, rng), strict=True)
        ]

    def verbs_by_row(self, stored: StoredRecord, span: Span) -> list[list[str]]:
        """For each of the clip's action features, the verbs whose time overlaps its own."""
        actions, grid = self._actions.read(stored, span), self.video.grid
        return [
            [verb.text for verb in actions if (verb.start or 0) < end and start < (verb.end or np.inf)]
            for start, end in (grid.rows(span, stored.record.duration)[:, None] + [0, 1]) / grid.rate
        ]

    @lazy
    def _actions(self) -> TextReader:
        """Opened on first use, because shards for evaluation need none."""
        return open_actions(self.shards, self.data.actions)


def open_actions(shards: ShardSet, name: str) -> TextReader:
    try:
        return open_texts(shards, "actions", name)
    except UserError as error:
        raise UserError(f"{error}. Or mine the captions during training, with --data.actions tiny") from error
