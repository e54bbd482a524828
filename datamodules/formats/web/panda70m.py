"""Panda-70M (Chen et al., 2024): a row for each upload, whose cells list its clips' times and captions."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import Row
from datamodules.formats.common.splits import splits_in_name
from datamodules.formats.common.tables import read_table
from datamodules.formats.common.times import parse_span
from datamodules.formats.web.clips import Clip, clip_sources, upload_of
from datamodules.formats.web.lists import list_in

_SIZE = re.compile(r"(?<![a-z0-9])(?:2m|10m|full)(?![a-z0-9])")


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    if annotations.suffix.lower() == ".zip":
        raise UserError(f"{annotations} is a zip archive; unzip it, and name the CSV file")
    paths = annotation_files(annotations, split, "panda*.csv", splits_of=_splits)
    rows = (row for path in paths for row in read_table(path, ("videoid", "timestamp", "caption")))
    return clip_sources(((upload_of(row, "videoid"), _clips(row)) for row in rows), videos)


def _splits(path: Path) -> list[str]:
    return splits_in_name(path) + _SIZE.findall(path.name.lower())


def _clips(row: Row) -> list[Clip]:
    spans, texts = list_in(row, "timestamp"), list_in(row, "caption")
    if len(spans) != len(texts):
        raise UserError(
            f"{row.where}: found {len(spans)} timestamps and {len(texts)} captions; make the two lists equally long"
        )
    return [Clip(row.where, parse_span(span, row.where), text) for span, text in zip(spans, texts, strict=True)]
