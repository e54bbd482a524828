"""HD-VILA-100M (Xue et al., 2022): a line for each upload with its clips' spans. The text is in a file apart."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from datamodules.core.record import Source
from datamodules.formats.common.locating import annotation_files, side_file
from datamodules.formats.common.rows import Row, read_entries
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.videos import strip_video_suffix
from datamodules.formats.web.clips import Clip, clip_sources, upload_of
from datamodules.formats.web.grouping import grouped

_log = logging.getLogger(__name__)

_TEXTS = "hdvila_clip_text*.jsonl"


class _Text(NamedTuple):
    name: str
    text: object


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    refuse_split(split, annotations)
    paths = annotation_files(annotations, None, "hdvila_part*.jsonl", "meta_part*.jsonl")
    uploads = (_upload(row) for path in paths for row in read_entries(path))
    texts = side_file(annotations, _TEXTS)
    return clip_sources(_with_texts(uploads, texts) if texts else _without_texts(uploads, annotations), videos)


def _upload(row: Row) -> tuple[str, list[Clip]]:
    clips = [Clip(clip.where, clip.pair("span"), None, _name(clip)) for clip in row.rows("clip")]
    return upload_of(row, "video_id"), clips


def _name(row: Row) -> str:
    """`<upload>.<number>`"""
    return strip_video_suffix(row.name("clip_id"))


def _without_texts(uploads: Iterable[tuple[str, list[Clip]]], annotations: Path) -> Iterator[tuple[str, list[Clip]]]:
    for upload, clips in uploads:
        yield upload, [clip._replace(is_withheld=True) for clip in clips]
    _log.warning(
        "%s comes with no %s, so its clips get no captions; add that file, or transcribe the shards",
        annotations,
        _TEXTS,
    )


def _with_texts(uploads: Iterable[tuple[str, list[Clip]]], path: Path) -> Iterator[tuple[str, list[Clip]]]:
    lines = (_Text(_name(row), row.get("text")) for row in read_entries(path))
    parts: Iterable[tuple[str, list[Clip] | _Text]]
    parts = chain(uploads, ((line.name.partition(".")[0], line) for line in lines))
    for upload, found in grouped(parts):
        texts: dict[str | None, list[object]] = {}
        for line in (part for part in found if isinstance(part, _Text)):
            texts.setdefault(line.name, []).append(line.text)
        for clips in (part for part in found if isinstance(part, list)):
            yield upload, [clip._replace(text=text) for clip in clips for text in texts.get(clip.name, [None])]
