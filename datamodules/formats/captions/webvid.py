"""WebVid (Bain et al., 2021): a table with one caption, `name`, for each video."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import Row
from datamodules.formats.common.tables import read_table
from datamodules.formats.common.videos import VideoFolder


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    paths = annotation_files(annotations, split, "results_*.csv", "*webvid*.csv")

    def rows() -> Iterator[Row]:
        return (row for path in paths for row in read_table(path, ("videoid", "name"), ("contenturl",)))

    # Ten million drafts are too many to hold, so each is given up at its video's last row.
    rows_left = Counter(str(row.integer("videoid")) for row in rows())
    folder = VideoFolder(videos)
    by_url = folder.by_url()
    drafts = Drafts()
    for row in rows():
        video_id = str(row.integer("videoid"))
        drafts[video_id].caption(row.where, row.get("name"))
        rows_left[video_id] -= 1
        if not rows_left[video_id]:
            # video2dataset's running numbers look like ids, so among its files only the address counts.
            url = row.optional_name("contenturl") or ""
            path = videos / by_url.get(url, f"not-downloaded/{video_id}.mp4") if by_url else folder.find(video_id)
            yield drafts.pop(video_id).to_source(video_id, path)
