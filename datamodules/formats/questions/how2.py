"""How2R and How2QA (Li et al., 2020): the authors' tables, timed within the whole upload, or VALUE's files."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.files import content_suffix
from datamodules.formats.common.locating import annotation_files, side_files
from datamodules.formats.common.rows import Row
from datamodules.formats.common.speech import with_subtitles
from datamodules.formats.common.tables import read_headerless
from datamodules.formats.questions import tv

_WRONG = ("wrong answer 1", "wrong answer 2", "wrong answer 3")


def read_queries(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    if not _is_table(annotations, "how2r_*.csv"):
        return tv.read_queries(annotations, videos, split, "how2r_*release.jsonl")
    drafts = Drafts()
    for path in annotation_files(annotations, split, "how2r_*.csv"):
        for row in read_headerless(path, ("video", "clip", "moment", "query")):
            drafts[_upload(row)].segment(row.where, row.pair("clip"))
            drafts[_upload(row)].caption(row.where, row.get("query"), row.pair("moment"))
    return with_subtitles(drafts, annotations, videos)


def read_questions(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    if not _is_table(annotations, "how2qa_*.csv"):
        return tv.read_questions(annotations, videos, split, "how2qa_*release.jsonl")
    drafts = Drafts()
    for path in annotation_files(annotations, split, "how2qa_*.csv"):
        for row in read_headerless(path, ("video", "span", *_WRONG, "question", "answer")):
            video_id, span, options = _upload(row), row.pair("span"), [row.get(name) for name in _WRONG]
            # The right answer is always last in the file. Its new place depends on nothing but the question.
            place = zlib.crc32(f"{video_id} {span}".encode()) % (len(options) + 1)
            options.insert(place, row.get("answer"))
            drafts[video_id].choice(row.where, row.get("question"), options, place, span)
    return with_subtitles(drafts, annotations, videos)


def _is_table(annotations: Path, pattern: str) -> bool:
    return bool(side_files(annotations, pattern)) if annotations.is_dir() else content_suffix(annotations) != ".jsonl"


def _upload(row: Row) -> str:
    if " " in (video_id := row.name("video")):
        raise UserError(f"{row.where}: {video_id[:80]!r} is not a YouTube id; keep the columns in their first order")
    return video_id
