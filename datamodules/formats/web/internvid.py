"""InternVid (Wang et al., 2023): a line for each clip, in no order."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.tables import read_table
from datamodules.formats.web.clips import Clip, clip_sources, upload_of

_TIMES = ("start_timestamp", "end_timestamp")


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    refuse_split(split, annotations, "and name the file of the subset")
    paths = annotation_files(annotations, None, "InternVid*.jsonl")
    rows = (row for path in paths for row in read_table(path, ("youtubeid", *_TIMES, "caption")))
    clips = ((upload_of(row, "youtubeid"), [Clip(row.where, row.span(*_TIMES), row.get("caption"))]) for row in rows)
    return clip_sources(clips, videos)
