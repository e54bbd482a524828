"""TGIF-QA (Jang et al., 2017): four tasks, of which `action` and `transition` are multiple choice."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.splits import splits_in_name
from datamodules.formats.common.tables import read_delimited
from datamodules.formats.common.videos import VideoFolder

_OPTIONS = ("a1", "a2", "a3", "a4", "a5")
_TASKS = {"action": "action", "count": "count", "frameqa": "frameqa", "trans": "transition"}


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    # The Total_* files repeat these.
    for path in annotation_files(
        annotations, split, "Train_*_question.csv", "Test_*_question.csv", splits_of=_splits_of
    ):
        for row in read_delimited(path, ("gif_name", "question", "answer", "vid_id")):
            draft, number = drafts[row.name("gif_name")], row.name("vid_id")
            facts = {"kind": _task(number), "id": number}
            if _OPTIONS[0] in row.cells:
                options = [row.get(name) for name in _OPTIONS]
                draft.choice(row.where, row.get("question"), options, row.integer("answer"), None, **facts)
            else:
                draft.open_question(row.where, row.get("question"), row.get("answer"), None, **facts)
    return drafts.sources(VideoFolder(videos, usual=".gif"))


def _task(name: str) -> str | None:
    return next((task for prefix, task in _TASKS.items() if prefix in name.lower()), None)


def _splits_of(path: Path) -> list[str]:
    parts, task = splits_in_name(path), _task(path.name)
    return parts + [f"{part}_{task}" for part in parts if task]
