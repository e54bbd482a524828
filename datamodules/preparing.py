"""`prepare`: annotations and video or picture files to shards."""

import io
import itertools
import os
import re
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from datamodules.errors import BadSample, UserError
from datamodules.formats import read_annotations
from datamodules.media import PICTURE_EXTENSIONS, Encoding, Picture, VideoInfo, probe, transcode
from datamodules.parallel import ordered_map
from datamodules.progress import with_progress
from datamodules.record import Record, Source
from datamodules.shards.manifest import Manifest, VideoSummary
from datamodules.shards.writer import Problem, WriteReport, claim_folder, conclude, write_shard

DEFAULT_ENCODING = Encoding()


@dataclass(frozen=True)
class _Converted:
    source: Source
    members: dict[str, bytes]
    info: VideoInfo


def prepare(
    format: str,
    annotations: str | os.PathLike[str] | None,
    videos: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    split: str | None = None,
    encoding: Encoding | None = DEFAULT_ENCODING,
    shard_records: int = 2000,
    shard_megabytes: float = 1000,
    workers: int | None = None,
) -> WriteReport:
    """Write the videos that the annotations name as shards in `out`. An `encoding` of None keeps the source bytes.

    A shard ends at `shard_records` or `shard_megabytes`, whichever comes first. The result does not depend on
    `workers`. Missing and unreadable videos are left out and named in the report.
    """
    if shard_records < 1 or shard_megabytes <= 0:
        raise UserError("--shard_records and --shard_megabytes must be above zero")
    out = Path(out)
    read = partial(read_annotations, format, None if annotations is None else Path(annotations), Path(videos), split)
    # A first reading finds any mistake in the annotations before hours of encoding, and holds none of them.
    total = sum(1 for _ in read())
    claim_folder(out)

    left_out: list[Problem] = []
    dropped: list[Problem] = []
    sides: list[int] = []
    rates: list[float] = []
    sounds: list[bool] = []

    def usable(results: Iterable[_Converted | Problem]) -> Iterator[tuple[Record, dict[str, bytes]]]:
        for result in results:
            if isinstance(result, Problem):
                left_out.append(result)
                continue
            dropped.extend(Problem(result.source.record.video_id, reason) for reason in result.source.dropped)
            sides.append(min(result.info.width, result.info.height))
            rates.append(result.info.fps)
            sounds.append(result.info.has_audio)
            yield result.source.record, result.members

    results = ordered_map(partial(_convert, encoding=encoding), read(), workers)
    records = usable(with_progress(results, "Preparing", total))
    shards = [
        write_shard(
            out / f"shard-{number:06d}.tar",
            _one_shard(itertools.chain([first], records), shard_records, shard_megabytes * 1e6),
        )
        for number, first in enumerate(records)
    ]
    report = conclude(out, shards, left_out, dropped)
    summary = VideoSummary(
        statistics.median_low(sides), round(statistics.median_low(rates), 3), sum(sounds), encoding is not None
    )
    Manifest(shards, video=summary).write(out)
    return report


def _one_shard(
    records: Iterator[tuple[Record, dict[str, bytes]]], max_records: int, max_bytes: float
) -> Iterator[tuple[Record, dict[str, bytes]]]:
    for record, members in itertools.islice(records, max_records):
        yield record, members
        max_bytes -= sum(map(len, members.values()))
        if max_bytes <= 0:
            return


def _convert(source: Source, encoding: Encoding | None) -> _Converted | Problem:
    try:
        if not source.path.is_file():
            raise BadSample(f"its video is missing: {source.path}")
        _require_annotation(source)
        if source.path.suffix[1:].lower() in PICTURE_EXTENSIONS:  # By name: a ".mp4" with a picture in it is refused.
            members, info = _store_picture(source.path, encoding)
        else:
            members, info = _copy(source.path) if encoding is None else _reencode(source.path, encoding)
        source = _fit_to_duration(source, info.duration)
        _require_annotation(source)
    except BadSample as error:
        return Problem(source.record.video_id, str(error))
    return _Converted(source, members, info)


def _require_annotation(source: Source) -> None:
    if not source.record.captions and not source.record.labels:
        raise BadSample("it has no usable caption" + (f" ({source.dropped[0]})" if source.dropped else ""))


def _copy(path: Path) -> tuple[dict[str, bytes], VideoInfo]:
    try:
        with path.open("rb") as file:
            info = probe(file)
        content = path.read_bytes()
    except OSError as error:
        raise BadSample(f"its video cannot be read: {error}") from error
    extension = path.suffix[1:].lower()
    return {extension if re.fullmatch(r"(?!json$)[a-z0-9]+", extension) else "video": content}, info


def _reencode(path: Path, encoding: Encoding) -> tuple[dict[str, bytes], VideoInfo]:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "video.mp4"
        info = transcode(path, target, encoding)
        return {"mp4": target.read_bytes()}, info


def _store_picture(path: Path, encoding: Encoding | None) -> tuple[dict[str, bytes], VideoInfo]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadSample(f"its picture cannot be read: {error}") from error
    with Picture(io.BytesIO(content)) as picture:
        if encoding is None:
            return {picture.extension: content}, picture.info
        jpeg = picture.as_jpeg(encoding.short_side)
        return {"jpg": jpeg}, picture.info if jpeg == content else probe(io.BytesIO(jpeg), picture=True)


def _fit_to_duration(source: Source, duration: float) -> Source:
    kept, dropped = [], list(source.dropped)
    for caption in source.record.captions:
        if caption.start is not None and caption.start >= duration:
            dropped.append(f"a caption starts at {caption.start:g} s and the video ends at {duration:g} s")
        else:
            kept.append(caption)
    record = replace(source.record, captions=tuple(kept), duration=round(duration, 4))
    return Source(record, source.path, tuple(dropped))
