"""Reading the actions or dense captions of a clip, as `extract` stored them or as the loader derives them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from datamodules.batches.clip_readers import Span
from datamodules.core.record import Caption
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.streams.choosing import TINY, require_video, stored_stream
from pipeline.streams.colour_regions import COLOUR_REGIONS
from pipeline.streams.regions import TinyRegions
from pipeline.streams.verbs import Lexicon
from pipeline.streams.wording import describe_regions, wording_extractor

TextKind = Literal["actions", "dense_captions"]


class TextReader(Protocol):
    @property
    def extractor(self) -> Extractor: ...

    def read(self, stored: StoredRecord, span: Span) -> list[Caption]:
        """The texts that overlap the span, possibly none. Each has its times, and they come in order of time."""


def open_texts(shards: ShardSet, kind: TextKind, name: str) -> TextReader:
    """`name` is a stream's, "auto" for the newest stream of this kind, or "tiny" for texts derived in the loader."""
    if name != TINY:
        stream = stored_stream(shards, kind, name)
        return StoredTexts(stream, shards.streams[stream])
    if kind == "actions":
        return TinyActions()
    require_video(shards, kind)
    return TinyDenseCaptions()


@dataclass(frozen=True)
class StoredTexts:
    stream: str
    extractor: Extractor

    def read(self, stored: StoredRecord, span: Span) -> list[Caption]:
        return _overlapping(stored.texts(self.stream), span, stored.record.duration)


class TinyActions:
    """What `extract --backbone verbs` would store."""

    @property
    def extractor(self) -> Extractor:
        return Lexicon.english().extractor

    def read(self, stored: StoredRecord, span: Span) -> list[Caption]:
        return Lexicon.english().actions(_overlapping(stored.record.captions, span, stored.record.duration))


class TinyDenseCaptions:
    """A phrase for each patch of colour in the middle of the span."""

    extractor = wording_extractor(COLOUR_REGIONS)

    def read(self, stored: StoredRecord, span: Span) -> list[Caption]:
        regions = TinyRegions().read(stored, span, COLOUR_REGIONS.classes)
        return [Caption(phrase, *span) for phrase in describe_regions(regions, COLOUR_REGIONS)]


def _overlapping(texts: Iterable[Caption], span: Span, duration: float) -> list[Caption]:
    """A text that only touches the span is left out, unless the span is an instant. An untimed one is never."""
    found = []
    for text in texts:
        if text.start is None or text.end is None:
            found.append(replace(text, start=0.0, end=duration))
        elif text.start == span[0] or text.start < span[0] < text.end or span[0] < text.start < span[1]:
            found.append(text)
    return found
