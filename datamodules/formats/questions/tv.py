"""TVR and TVC (Lei et al., 2020), TVQA and TVQA+ (Lei et al., 2018, 2020), and their shows' subtitles.

The VALUE benchmark (Li et al., 2021) gives How2R and How2QA the layouts of TVR and TVQA.
"""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files, side_files
from datamodules.formats.common.rows import Row, read_entries
from datamodules.formats.common.speech import SUBTITLE_LISTS, add_lines, with_subtitles
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.videos import VideoFolder

_TVQA = [f"tvqa_{split}*.jsonl" for split in ("train", "val", "test")]
_TVQA_PLUS = [f"tvqa_plus_{split}*.json" for split in ("train", "val", "test")]


def read_queries(
    annotations: Path, videos: Path, split: str | None, pattern: str = "tvr_*release.jsonl"
) -> Iterator[Source]:
    drafts = Drafts()
    for row in _entries(annotations, split, pattern):
        kind, number = row.optional_name("type"), row.optional_name("desc_id")
        drafts[row.name("vid_name")].caption(row.where, row.get("desc"), row.optional_pair("ts"), kind=kind, id=number)
    return with_subtitles(drafts, annotations, videos)


def read_captions(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    for row in _entries(annotations, split, "tvc_*release.jsonl"):
        draft, span = drafts[row.name("vid_name")], row.optional_pair("ts")
        draft.segment(row.where, span, row.name("clip_id"))
        for caption in row.rows("descs") if row.has("descs") else ():
            draft.caption(caption.where, caption.get("desc"), span, id=caption.optional_name("desc_id"))
    return with_subtitles(drafts, annotations, videos)


def read_questions(annotations: Path, videos: Path, split: str | None, pattern: str | None = None) -> Iterator[Source]:
    # TVQA+ repeats questions of TVQA, so a folder gives only one of the two.
    is_plus = side_files(annotations, *_TVQA_PLUS) and not side_files(annotations, *_TVQA)
    patterns = [pattern] if pattern else _TVQA_PLUS if is_plus else _TVQA
    drafts = Drafts()
    for row in _entries(annotations, split, *patterns):
        draft = drafts[row.name("vid_name")]
        options = [row.get(f"a{number}") for number in range(5 if "a4" in row.cells else 4)]
        answer, span = row.optional_integer("answer_idx"), row.optional_pair("ts")
        draft.choice(row.where, row.get("q"), options, answer, span, id=row.optional_name("qid"))
    return with_subtitles(drafts, annotations, videos)


def read_subtitles(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    """For pre-training, where the subtitles are the text to learn from and so become the captions."""
    refuse_split(split, annotations)
    drafts = Drafts()
    for row in _entries(annotations, None, SUBTITLE_LISTS):
        if (video_id := row.name("vid_name")) in drafts:
            drafts[video_id].drop(row.where, "the clip's subtitles are listed a second time")
        else:
            add_lines(row, drafts[video_id].caption)
    return drafts.sources(VideoFolder(videos))


def _entries(annotations: Path, split: str | None, *patterns: str) -> Iterator[Row]:
    return (row for path in annotation_files(annotations, split, *patterns) for row in read_entries(path))
