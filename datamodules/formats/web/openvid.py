"""OpenVid-1M (Nan et al., 2024): a table with a long caption for each clip, and the clips already cut."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import Row
from datamodules.formats.common.splits import splits_in_name
from datamodules.formats.common.tables import read_table
from datamodules.formats.common.videos import VideoFolder, strip_video_suffix
from datamodules.formats.web.grouping import grouped


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    paths = annotation_files(annotations, split, "OpenVid*.csv", splits_of=_splits)
    rows = (row for path in paths for row in read_table(path, ("video", "caption")))
    folder = VideoFolder(videos)
    for video_id, captions in grouped((_video_id(row), (row.where, row.get("caption"))) for row in rows):
        draft = Draft()
        # OpenVidHD lists many of OpenVid-1M's clips again.
        for where, text in {repr(text): (where, text) for where, text in captions}.values():
            draft.caption(where, text)
        yield draft.to_source(video_id, folder.find(video_id))


def _splits(path: Path) -> list[str]:
    return [*(splits_in_name(path) or ["train"]), "hd" if "hd" in path.name.lower() else "1m"]


def _video_id(row: Row) -> str:
    return strip_video_suffix(posixpath.basename(row.name("video").replace("\\", "/")))
