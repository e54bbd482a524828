"""MSRVTT-QA (Xu et al., 2017) and the MSR-VTT multiple-choice test (Yu et al., 2018) in ClipBERT's layout."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.drafts import NO_QUESTION, Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import read_entries
from datamodules.formats.common.videos import VideoFolder

_OPEN = ("*_qa.json", "qa_*.jsonl", "train.jsonl", "val.jsonl", "test.jsonl")


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    return _read_questions(annotation_files(annotations, split, *_OPEN), videos)


def read_choices(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    return _read_questions(annotation_files(annotations, split, "*mc_*.jsonl"), videos)


def _read_questions(paths: list[Path], videos: Path) -> Iterator[Source]:
    drafts = Drafts()
    for row in (row for path in paths for row in read_entries(path)):
        if row.has("options"):
            options, answer = row.get("options", list), row.optional_integer("answer")
            drafts[row.name("clip_name")].choice(row.where, NO_QUESTION, options, answer, id=row.optional_name("qid"))
            continue
        video_id = row.name("video_id")
        draft = drafts[f"video{video_id}" if video_id.isdecimal() else video_id]  # The authors' files number them.
        kind, number = row.optional_name("answer_type"), row.optional_name("id")
        draft.open_question(row.where, row.get("question"), row.get("answer"), kind=kind, id=number)
    return drafts.sources(VideoFolder(videos))
