"""CMU-MOSI (Zadeh et al., 2016): a sentiment from -3 to 3 for each opinion in a video review."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files, listed_in_split, side_files
from datamodules.formats.common.speech import with_subtitles
from datamodules.formats.common.tables import read_headerless
from datamodules.formats.common.times import uses_decimal_comma
from datamodules.formats.common.videos import VideoFolder


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    [path] = annotation_files(annotations, None, "OpinionLevelSentiment.csv")
    rows = list(read_headerless(path, ("start", "end", "video", "segment", "score")))
    decimal_comma = uses_decimal_comma(row.get(column) for row in rows for column in ("start", "end", "score"))
    listed = listed_in_split(annotations, split, side_files(annotations, "*_list.txt"))
    folder = VideoFolder(videos)
    drafts = Drafts()
    for row in rows:
        if listed is None or row.name("video") in listed:
            # The release has both the whole reviews and a file for each opinion.
            cut, span = f"{row.name('video')}_{row.integer('segment')}", row.span(decimal_comma=decimal_comma)
            video_id, place = (cut, None) if folder.match(cut) else (row.name("video"), span)
            drafts[video_id].score(row.where, row.number("score", decimal_comma), "sentiment", place)
    return with_subtitles(drafts, annotations, videos)
