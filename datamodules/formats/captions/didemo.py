"""DiDeMo (Hendricks et al., 2017). Several annotators timed each sentence, as inclusive numbers of 5 s chunks."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import read_entries
from datamodules.formats.common.times import parse_span
from datamodules.formats.common.videos import VideoFolder

_CHUNK_SECONDS = 5.0


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    names: dict[str, str] = {}
    for path in annotation_files(annotations, split, "*_data.json"):
        for row in read_entries(path):
            name = row.name("video")
            video_id = posixpath.splitext(name)[0]  # Any extension, even a bare dot.
            names[video_id] = name
            chunks = (parse_span(pair, row.where) for pair in row.get("times", list))
            votes = tuple((first * _CHUNK_SECONDS, (last + 1) * _CHUNK_SECONDS) for first, last in chunks)
            span = max(sorted(votes), key=votes.count, default=None)
            number = row.optional_name("annotation_id")
            drafts[video_id].caption(row.where, row.get("description"), span, id=number, votes=votes)
    # Converted copies keep the old extension before the new: a.mov.mp4.
    return drafts.sources(VideoFolder(videos), lambda video_id: [names[video_id]])
