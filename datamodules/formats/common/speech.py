"""The subtitles that come with a dataset of queries, captions or questions."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from datamodules.core.record import Source, Span
from datamodules.formats.common.cues import read_cues
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import folder_of, side_files
from datamodules.formats.common.rows import Row, read_entries
from datamodules.formats.common.videos import VideoFolder

_log = logging.getLogger(__name__)

SUBTITLE_LISTS = "*subtitles*.jsonl"
_ENDINGS = (".vtt", ".srt", ".en.vtt", ".en.srt")


def add_lines(clip: Row, add: Callable[[str, object, Span], None]) -> None:
    for line in clip.rows("sub"):
        add(line.where, line.get("text"), line.span())


def with_subtitles(drafts: Drafts, annotations: Path, videos: Path) -> Iterator[Source]:
    """The drafts as sources, with subtitles from a list or from a `*subtitles` folder beside the annotations."""
    lists = [path for path in side_files(annotations, SUBTITLE_LISTS) if path != annotations]
    folders = sorted(path for path in folder_of(annotations).glob("*[Ss]ubtitles") if path.is_dir())
    lacking = set(drafts)
    for clip in (clip for path in lists for clip in read_entries(path)):
        if (video_id := clip.name("vid_name")) in lacking:
            lacking.remove(video_id)
            add_lines(clip, drafts[video_id].subtitle)
    for folder in folders:
        files = {path.name: path for path in side_files(folder, "*.vtt", "*.srt")}
        for video_id in sorted(lacking):
            if path := next((files[video_id + ending] for ending in _ENDINGS if video_id + ending in files), None):
                lacking.remove(video_id)
                read_cues(path, drafts[video_id].subtitle)
    if lacking and (places := [*lists, *folders]):
        _log.warning(
            "%d of %d videos, such as %s, have no subtitles in %s", len(lacking), len(drafts), min(lacking), places[0]
        )
    return drafts.sources(VideoFolder(videos))
