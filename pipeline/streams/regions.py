"""Reading the regions of a clip, as `extract` stored them or as the loader derives them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from datamodules.batches.clip_readers import RowGrid, Span
from datamodules.core.errors import BadSample
from datamodules.media import open_video
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.streams.choosing import TINY, require_video, stored_stream
from pipeline.streams.colour_regions import COLOUR_REGIONS, find_colour_regions
from pipeline.streams.detected import Regions

__all__ = ["RegionReader", "Regions", "StoredRegions", "TinyRegions", "open_regions"]

_MOTION_SECONDS = 0.5


class RegionReader(Protocol):
    @property
    def extractor(self) -> Extractor: ...

    def read(self, stored: StoredRecord, span: Span, most: int) -> Regions:
        """From 1 to `most` regions seen during the span."""


def open_regions(shards: ShardSet, name: str) -> RegionReader:
    """`name` is a stream's, "auto" for the newest stream of regions, or "tiny" for patches of colour."""
    if name == TINY:
        require_video(shards, "regions")
        return TinyRegions()
    stream = stored_stream(shards, "regions", name)
    return StoredRegions(stream, shards.streams[stream])


@dataclass(frozen=True)
class StoredRegions:
    """Rows spread over the span take turns to give their next most prominent region."""

    stream: str
    extractor: Extractor

    def read(self, stored: StoredRecord, span: Span, most: int) -> Regions:
        table = stored.rows(self.stream, self.extractor)
        rows = RowGrid(self.extractor.rate, most, spread=True).rows(span, stored.record.duration)
        rows = np.unique(np.minimum(rows, len(table) - 1))
        turns = np.stack([table.read_leading(int(row), most) for row in rows], axis=1)
        turns = turns.reshape(-1, turns.shape[-1])
        used = np.flatnonzero(turns.view(np.uint16)[:, -self.extractor.classes :].any(1))
        if not len(used):
            raise BadSample(f"its {self.stream} stream has no region from {span[0]:g} s to {span[1]:g} s")
        return Regions.unpacked(turns[used[:most]], self.extractor.width)


@dataclass(frozen=True)
class TinyRegions:
    """The patches of colour in the middle of the span, from two small frames."""

    extractor: Extractor = COLOUR_REGIONS

    def read(self, stored: StoredRecord, span: Span, most: int) -> Regions:
        middle = (span[0] + span[1]) / 2
        with open_video(stored.video_file()) as video:
            frames = video.frames_at([middle, min(middle + _MOTION_SECONDS, span[1])], self.extractor.size)
        return find_colour_regions(frames).first(most)
