"""Writing one stream as shards that mirror those it was made from."""

import hashlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from datamodules.core.errors import UserError
from datamodules.core.record import Caption, Record
from datamodules.io import storage
from datamodules.io.absence import source_away
from datamodules.shards.folders import ShardFolder
from datamodules.shards.format.job import Facts, Made, ShardJob, Share, WriteReport
from datamodules.shards.format.manifest import Extractor, Manifest, ShardEntry
from datamodules.shards.format.writer import Problem, encode_texts
from datamodules.shards.shardset import ShardSet

log = logging.getLogger("vidlang")


class StreamMaker(ABC):
    def __init__(self, source: ShardSet, stream: str, extractor: Extractor) -> None:
        self.source, self.stream, self.extractor = source, stream, extractor
        self.settings: dict[str, Any] = {}
        """What decides the stream's content besides the source and the extractor."""

    @abstractmethod
    def make(self, shards: list[int]) -> Generator[Made | Problem, None, None]:
        """One result for each record of these shards of the source, in order."""

    def with_texts(self, record: Record, texts: list[Caption], dropped: Iterable[str] = ()) -> Made:
        members = {f"{self.stream}.json": encode_texts(texts, record.duration)}
        return Made(record, members, tuple(dropped), {"has_texts": bool(texts)})


def store(maker: StreamMaker, out: Path, share: Share, on_record: Callable[[], None] | None = None) -> WriteReport:
    source, extractor = maker.source, maker.extractor

    def describe(shards: list[ShardEntry], facts: Facts) -> Manifest:
        if empty := facts["has_texts"][False]:
            remedy = "; for other verbs or another language, list them in --verbs FILE" * (extractor.kind == "actions")
            kind = extractor.kind.replace("_", " ")
            log.warning(f"{empty} of the {facts['has_texts'].total()} videos have no {kind}{remedy}")
        return Manifest(shards, streams={maker.stream: extractor}, joins=join_path(source, out))

    made_by = {key: value for key, value in asdict(extractor).items() if key != "class_names" and value is not None}
    settings = {**made_by, "stream": maker.stream, **maker.settings}
    return mirroring(source, out, settings, maker.make, describe, on_record).run(share, "Extracting")


def mirroring(
    source: ShardSet,
    out: Path,
    settings: dict[str, Any],
    make: Callable[[list[int]], Generator[Made | Problem, None, None]],
    describe: Callable[[list[ShardEntry], Facts], Manifest] | None = None,
    on_record: Callable[[], None] | None = None,
    reads_media: bool = True,
) -> ShardJob:
    """The job that writes a shard for each of the source's, under its name. `make` takes the shards' numbers."""
    entries = [entry for _, entry in source.shards]
    numbers = {entry.name: number for number, entry in enumerate(entries)}

    def make_named(names: list[str]) -> Generator[Made | Problem, None, None]:
        made_from = (name for name in names for _ in range(entries[numbers[name]].records))
        with closing(make([numbers[name] for name in names])) as results:
            for result, name in zip(results, made_from, strict=False):
                if reads_media and isinstance(result, Problem):
                    require_whole(source.shards[numbers[name]][0], name)
                if on_record:
                    on_record()
                yield result

    def joined(shards: list[ShardEntry], _: Facts) -> Manifest:
        return Manifest(shards, joins=join_path(source, out))

    counts = {entry.name: entry.records for entry in entries}
    return ShardJob(out, counts, settings | {"inputs": inputs_digest(source)}, make_named, describe or joined)


def inputs_digest(source: ShardSet) -> str:
    return digest_of([[entry for _, entry in source.shards], source.video])


def join_path(source: ShardSet, out: Path) -> str | None:
    """A stored file never names a command to run, nor holds a signature or a password."""
    (folder,) = source.folders
    if source.is_piped or source.location != source.given_location:
        return None
    return folder if storage.is_remote(folder) else os.path.relpath(folder, out.resolve())


def require_joinable(source: ShardSet, out: Path, verb: str) -> None:
    """For a command that stores only records, which are of no use without the source."""
    if len(source.folders) > 1:
        raise UserError(f"{source.location} names {len(source.folders)} folders; {verb} each into its own")
    if (path := join_path(source, out)) is None:
        raise UserError(
            f"the result would refer to {source.location}, and a stored file cannot hold a command or a signature; "
            "use a folder or a plain URL, or store the tars with `vidlang prepare webdataset`"
        )
    if path == ".":
        raise UserError(f"--out is the folder of the shards themselves; {verb} into a new one")


def require_whole(folder: ShardFolder | None, name: str) -> None:
    """A record past the end of a tar that is still being copied is no bad video, and must not be left out for good."""
    while folder and name in folder.entries:
        for location, fault in folder.damaged([folder.entries[name]]).items():
            raise source_away(location, f"it {fault}")
        folder = None if folder.has_media else folder.joined


def digest_of(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr(value).encode())
    return digest.hexdigest()[:16]
