"""Streams of texts that need no video: verbs from the captions, and dense captions from a file or from detections."""

import logging
import mimetypes
import posixpath
from abc import abstractmethod
from collections.abc import Generator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from datamodules.core.errors import BadSample, UserError
from datamodules.core.record import Caption, Source
from datamodules.formats import read_annotations
from datamodules.shards.format.job import Made
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.format.writer import Problem, key_for
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.backbones.catalogue import file_label
from pipeline.corpus.extraction.storing import StreamMaker, digest_of
from pipeline.streams.choosing import AUTO, stored_stream
from pipeline.streams.detected import Regions
from pipeline.streams.verbs import Lexicon
from pipeline.streams.wording import describe_regions, wording_extractor

log = logging.getLogger("vidlang")

DEFAULT_CAPTIONS_A_ROW = 5


class _FromRecords(StreamMaker):
    @abstractmethod
    def made_of(self, stored: StoredRecord) -> Made: ...

    def make(self, shards: list[int]) -> Generator[Made | Problem, None, None]:
        for shard in shards:
            for number in range(self.source.counts[shard]):
                stored = self.source.read(shard, number)
                try:
                    yield self.made_of(stored)
                except BadSample as error:
                    yield Problem(stored.key, str(error))


class Verbs(_FromRecords):
    def __init__(self, source: ShardSet, stream: str, verbs: Path | None) -> None:
        self.lexicon = Lexicon.english() if verbs is None else Lexicon.read(verbs)
        super().__init__(source, stream, self.lexicon.extractor)

    def made_of(self, stored: StoredRecord) -> Made:
        return self.with_texts(stored.record, self.lexicon.actions(stored.record.captions))


class Detections(_FromRecords):
    def __init__(self, source: ShardSet, stream: str, regions: str | None, most: int | None) -> None:
        self.regions = stored_stream(source, "regions", regions or AUTO)
        self.detector, self.most = source.streams[self.regions], most or DEFAULT_CAPTIONS_A_ROW
        if len(self.detector.class_names) != self.detector.classes:
            raise UserError(f"the manifest does not name the classes of {self.regions}; extract those regions again")
        super().__init__(source, stream, wording_extractor(self.detector))
        self.settings = {"from_stream": self.regions}

    def made_of(self, stored: StoredRecord) -> Made:
        table = stored.rows(self.regions, self.detector)
        rows = (Regions.unpacked(table.read(row, row + 1)[0], self.detector.width) for row in range(len(table)))
        phrases = [describe_regions(regions, self.detector)[: self.most] for regions in rows]
        return self.with_texts(stored.record, timed_by_row(phrases, self.detector.rate, stored.record.duration))


class CaptionFile(_FromRecords):
    def __init__(
        self, source: ShardSet, stream: str, annotations: Path | None, format: str | None, videos: Path | None
    ) -> None:
        if annotations is None:
            raise UserError("--backbone caption_file needs the table of dense captions; name it with --annotations")
        # The readers look for each video only to name it, and here the videos may be long gone.
        with TemporaryDirectory() as nowhere:
            folder = videos or Path(nowhere)
            try:
                listed = list(read_annotations(format or "table", annotations, folder))
            except UserError as error:
                raise UserError(str(error).replace(nowhere, "a folder named with --videos")) from error
        self.by_key = _by_key(listed, folder)
        known = {self.by_key[stored.key].record.video_id for stored in source if stored.key in self.by_key}
        if not known:
            raise UserError(
                f"{annotations} describes none of the videos in {source.location}: it has ids such as "
                f"{listed[0].record.video_id!r}, and the shards keys such as {source[0].key!r}. "
                "Name each video as the annotations given to `vidlang prepare` did"
            )
        if others := [item.record.video_id for item in listed if item.record.video_id not in known]:
            log.warning(f"{len(others)} videos of {annotations}, such as {others[0]}, are not in {source.location}")
        label = file_label(annotations) if annotations.is_file() else annotations.resolve().name
        super().__init__(source, stream, Extractor("caption_file", label, 0, size=0, window=0, kind="dense_captions"))
        self.settings = {"captions": digest_of(item.record for item in listed)}

    def made_of(self, stored: StoredRecord) -> Made:
        if (listed := self.by_key.get(stored.key)) is None:
            return self.with_texts(stored.record, [])
        duration = stored.record.duration
        kept, dropped = [], list(listed.dropped)
        for caption in listed.record.captions:
            if caption.start is not None and caption.start >= duration:
                dropped.append(f"a dense caption starts at {caption.start:g} s and the video ends at {duration:g} s")
            else:
                kept.append(caption)
        return self.with_texts(stored.record, kept, dropped)


def _by_key(listed: Sequence[Source], folder: Path) -> dict[str, Source]:
    """Whether an id keeps its extension depends on the files that `prepare` saw, so either spelling is found."""
    by_key = {key_for(item.record.video_id): item for item in listed}
    for item in listed:
        if item.path.is_relative_to(folder):
            name = item.path.relative_to(folder).as_posix()
            by_key.setdefault(key_for(name), item)
            if (mimetypes.guess_type(name)[0] or "").startswith("image/"):
                by_key.setdefault(key_for(posixpath.splitext(name)[0]), item)
    return by_key


def timed_by_row(rows: Sequence[Sequence[str]], rate: float, duration: float) -> list[Caption]:
    """Each row's texts, lasting as long as that row does. The last row ends with the video."""
    edges = [*(round(row / rate, 6) for row in range(len(rows))), duration]
    return [Caption(text, edges[row], edges[row + 1]) for row, texts in enumerate(rows) for text in texts]
