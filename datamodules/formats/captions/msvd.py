"""MSVD (Chen and Dolan, 2011). A clip's id is `<YouTube id>_<start>_<end>`, and its file is already cut."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.files import content_suffix
from datamodules.formats.common.locating import annotation_files, listed_in_split, side_files
from datamodules.formats.common.rows import read_entries, read_matches
from datamodules.formats.common.tables import read_delimited
from datamodules.formats.common.videos import VideoFolder, strip_video_suffix

_NAMES = ("*_label.json", "AllVideoDescriptions.txt", "video_corpus.csv")


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    lists = side_files(annotations, "*_list.txt")
    # The three layouts hold the same captions, so a folder is read in one of them only.
    pattern = next((name for name in _NAMES if side_files(annotations, name)), _NAMES[0])
    drafts = Drafts()
    for path in annotation_files(annotations, None if lists else split, pattern):
        if content_suffix(path) == ".txt":
            for row in read_matches(
                path, r"(?P<id>\S+_\d+_\d+)(?:\s+(?P<text>.*))?", "mv89psg6zh4_33_46 a bird bathes"
            ):
                drafts[row.name("id")].caption(row.where, row.get("text"))
        elif content_suffix(path) == ".csv":
            for row in read_delimited(path, ("videoid", "start", "end", "language", "description")):
                if row.get("language").lower() == "english":
                    video_id = f"{row.name('videoid')}_{row.integer('start')}_{row.integer('end')}"
                    drafts[video_id].caption(row.where, row.get("description"))
        else:
            for row in read_entries(path):
                draft = drafts[strip_video_suffix(row.name("id"))]
                for text in row.get("caption", list):
                    draft.caption(row.where, text)
    return drafts.only(listed_in_split(annotations, split, lists) if lists else None).sources(VideoFolder(videos))
