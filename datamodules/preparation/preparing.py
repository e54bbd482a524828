"""`prepare`: annotations and their videos, pictures, sounds or features to shards."""

import hashlib
import itertools
import os
import tempfile
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.core.errors import BadSample, StorageError, UserError
from datamodules.core.files import require_writable
from datamodules.core.record import Source
from datamodules.formats import TAR_FORMAT, read_annotations
from datamodules.formats.videos import with_own_subtitles
from datamodules.io.absence import is_away, source_away
from datamodules.media import Encoding
from datamodules.preparation.exclusion import Exclusion
from datamodules.preparation.feature_files import FeatureFiles, Features
from datamodules.preparation.media_files import MediaFiles, made_from
from datamodules.preparation.tar_streams import TarStreams
from datamodules.shards.format.job import Made, ShardJob, Share, WriteReport
from datamodules.shards.format.writer import Problem
from datamodules.workers.parallel import DEFAULT_DEADLINE_SECONDS, Lost, ordered_map, require_deadline

DEFAULT_ENCODING = Encoding()


def prepare(
    format: str,
    annotations: str | os.PathLike[str] | None,
    videos: str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    exclude: str | os.PathLike[str] | None = None,
    encoding: Encoding | None = DEFAULT_ENCODING,
    features: Features | None = None,
    shard_records: int = 2000,
    shard_megabytes: float = 1000,
    workers: int | None = None,
    decode_deadline: float = DEFAULT_DEADLINE_SECONDS,
    rank: int = 0,
    world_size: int = 1,
) -> WriteReport:
    """Write the videos that the annotations name as shards in `out`. docs/data.md describes each option.

    An `encoding` of None keeps the source bytes. `features` are stored in place of the videos, which may then be None.
    Called again after an interruption, it goes on. The result depends on neither `workers` nor `world_size`. Missing
    and unreadable videos are left out and named in the report. One that goes away meanwhile raises StorageError.

    For the format `webdataset`, `videos` or the paths of `features` name tars, which hold their own captions.
    """
    if shard_records < 1 or not shard_megabytes > 0:
        raise UserError("--shard_records and --shard_megabytes must be above zero")
    if videos is None and features is None and format != TAR_FORMAT:
        raise UserError("give --videos the folder that holds the videos, or --features what was extracted from them")
    require_deadline(decode_deadline)
    require_writable(Path(out))
    share = Share(rank, world_size)
    exclusion = None if exclude is None else Exclusion(Path(exclude))
    settings: dict[str, Any] = {"format": format, "split": split, "shard_records": shard_records}
    settings["shard_megabytes"] = float(shard_megabytes)

    with tempfile.TemporaryDirectory(prefix="vidlang-") as scratch:
        if format == TAR_FORMAT:
            if split or columns:
                raise UserError("tars have no splits or columns; leave out --split and --columns")
            typed, media = _tars_named(annotations, videos, features), MediaFiles(encoding, Path(scratch))
            tars = TarStreams(typed, media, features, exclusion, workers, decode_deadline)
            return tars.write(Path(out), settings, share)
        # Readers want a folder to place the videos in, although with features they need find none there.
        folders = [location for location in features.locations if location.is_dir()] if features else []
        root = Path(videos) if videos is not None else next(iter(folders), Path(scratch))
        files: MediaFiles | FeatureFiles
        files = (
            FeatureFiles(features, root, workers, decode_deadline) if features else MediaFiles(encoding, Path(scratch))
        )
        listing = None if annotations is None else Path(annotations)
        plan = _Plan(partial(read_annotations, format, listing, root, split, columns=columns), exclusion)
        plan.divide(files.size_of, shard_records, shard_megabytes * 1e6)
        if plan.last_found:  # If the mount dropped meanwhile, this plan would make a later, whole one be refused.
            _require_unchanged(files, plan.last_found)

        def make(names: list[str]) -> Generator[Made | Problem, None, None]:
            convert = partial(_convert, files, format == "videos" and not features)
            with closing(ordered_map(convert, plan.sources(names), workers, decode_deadline)) as results:
                for result in results:
                    if isinstance(result, Lost):
                        _require_unchanged(files, result.item)
                        yield Problem(result.item.source.record.video_id, result.reason)
                    else:
                        yield result

        settings |= {**files.settings, "inputs": plan.digest}
        report = ShardJob(Path(out), plan.counts, settings, make, files.describe).run(share, "Preparing")
    return replace(report, excluded=plan.excluded)


def _tars_named(
    annotations: str | os.PathLike[str] | None, videos: str | os.PathLike[str] | None, features: Features | None
) -> str:
    """They hold both the videos and the annotations, so either argument may name them."""
    paths = features.paths if features else []
    given = [annotations, videos, *([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if len(named := {os.fspath(one) for one in given if one is not None}) != 1:
        raise UserError(
            "the tars hold their own captions, so name them once, with --videos or else --features. "
            "Put quotes around a brace pattern, and join several with '::'"
        )
    return named.pop()


class _Planned(NamedTuple):
    source: Source
    size: int | None
    """When the job was planned. None if it was missing then."""


class _Plan:
    """Which videos go into which shard. It holds 16 bytes for each video, and reads the annotations again for the rest.

    Shards are cut by the sizes of the source files, which every host can know without converting any.
    """

    def __init__(self, read: Callable[[], Iterable[Source]], exclusion: Exclusion | None) -> None:
        self._read, self._exclusion = read, exclusion
        self._marks, self._sizes = array("Q"), array("q")
        self.last_found: _Planned | None = None
        self.counts: dict[str, int] = {}
        self.excluded = 0
        self.digest = ""

    def divide(self, size_of: Callable[[Source], int | None], most_records: int, most_bytes: float) -> None:
        """Reads everything once, which also finds any mistake in the annotations before hours of encoding."""
        digest, counts, records, total = hashlib.sha256(), [0], 0, 0
        for source in self._read():
            if self._is_excluded(source):
                self.excluded += 1
                continue
            # A missing video takes no room, so that shards are full however many have gone from the web.
            if (size := size_of(source)) is not None:
                if records >= most_records or total >= most_bytes:
                    counts.append(0)
                    records, total = 0, 0
                records, total = records + 1, total + size
                self.last_found = _Planned(source, size)
            counts[-1] += 1
            kept_id = source.record.video_id
            self._marks.append(_mark(source))
            self._sizes.append(-1 if size is None else size)
            digest.update(f"{self._marks[-1]} {size}\n".encode())
        if not self._marks:
            raise UserError(f"all {self.excluded} videos are on the list given to --exclude; check that list")
        if self._exclusion:
            self._exclusion.report(kept_id)
        self.counts = {f"shard-{number:06d}.tar": count for number, count in enumerate(counts)}
        self.digest = digest.hexdigest()[:16]

    def sources(self, names: list[str]) -> Iterator[_Planned]:
        """Those of the named shards, in order."""
        wanted = set(names)
        kept = itertools.chain((one for one in self._read() if not self._is_excluded(one)), itertools.repeat(None))
        marked = zip(self._marks, self._sizes, kept, strict=False)
        for name, count in self.counts.items():
            for mark, size, source in itertools.islice(marked, count):
                if name in wanted:
                    if source is None or _mark(source) != mark:
                        raise UserError(
                            "the annotations or the videos changed while they were being prepared; "
                            "put them back, or start again in another --out"
                        )
                    yield _Planned(source, None if size < 0 else size)
            if name == names[-1]:
                return

    def _is_excluded(self, source: Source) -> bool:
        return self._exclusion is not None and self._exclusion.holds(source.record.video_id)


def _mark(source: Source) -> int:
    content = source.record.to_json() + os.fsencode(source.path.name)
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _convert(files: MediaFiles | FeatureFiles, reads_subtitles: bool, planned: _Planned) -> Made | Problem:
    source = planned.source
    try:
        source = with_own_subtitles(source) if reads_subtitles else source
        is_there = source.record.is_annotated or files.size_of(source) is not None  # Else `load` says what is missing.
        return made_from(source.record, source.dropped, partial(files.load, source), is_there)
    except BadSample as error:
        if planned.size is not None and is_away(error.__cause__):
            raise _gone(files, planned, error.__cause__) from error
        _require_unchanged(files, planned)
        return Problem(source.record.video_id, str(error))
    except OSError as error:
        if is_away(error):
            raise _gone(files, planned, error) from error
        raise


def _require_unchanged(files: MediaFiles | FeatureFiles, planned: _Planned) -> None:
    """Only a video that is as it was found may be called bad, which is for good."""
    if planned.size is not None and (size := files.size_of(planned.source)) != planned.size:
        raise _gone(files, planned, "it is missing now" if size is None else "its size has changed")


def _gone(files: MediaFiles | FeatureFiles, planned: _Planned, reason: object) -> StorageError:
    if isinstance(files, FeatureFiles):
        return source_away(f"the features of {planned.source.record.video_id}", reason)
    stand_in = f". If it is gone for good, any file of {planned.size} bytes in its place is left out as unreadable"
    return source_away(planned.source.path, reason, stand_in * (planned.size is not None))
