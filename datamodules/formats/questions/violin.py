"""VIOLIN (Liu et al., 2020): true and false statements, in the authors' one JSON file or in VALUE's layout."""

import reprlib
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.files import content_suffix
from datamodules.formats.common.locating import annotation_files, side_file
from datamodules.formats.common.rows import read_entries, read_members
from datamodules.formats.common.speech import with_subtitles
from datamodules.formats.common.splits import in_split
from datamodules.formats.common.videos import VideoFolder


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    original = side_file(annotations, "violin_annotation.json") if annotations.is_dir() else annotations
    if original is None or content_suffix(original) == ".jsonl":
        for path in annotation_files(annotations, split, "violin_*release.jsonl"):
            for row in read_entries(path):
                number = row.optional_name("example_id")
                drafts[row.name("vid_name")].statement(row.where, row.get("statement"), row.truth("answer"), id=number)
        return with_subtitles(drafts, annotations, videos)

    for video_id, clip in in_split(split, read_members(original), lambda member: [member[1].name("split")], original):
        for pair in clip.rows("statement"):
            if not isinstance(pair.cells, list) or len(pair.cells) != 2:
                raise UserError(f"{pair.where}: found {reprlib.repr(pair.cells)}; give a true and a false statement")
            for text, truth in zip(pair.cells, (True, False), strict=True):
                drafts[video_id].statement(pair.where, text, truth)
        for line in clip.rows("sub"):
            # The authors' code reads only the text, so the unit and the origin of the times are unknown.
            drafts[video_id].subtitle(
                line.where, line.cells[0] if isinstance(line.cells, list) and line.cells else line.cells
            )
    return drafts.sources(VideoFolder(videos))
