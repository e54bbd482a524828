"""COIN (Tang et al., 2019). Steps are timed from the start of the upload, whatever its `start` and `end` say."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Label, Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import read_document
from datamodules.formats.common.splits import in_split
from datamodules.formats.common.videos import VideoFolder


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    [path] = annotation_files(annotations, None, "COIN.json")
    members = read_document(path).members("database")
    drafts = Drafts()
    for video_id, entry in in_split(split, members, lambda member: [member[1].name("subset")], path):
        draft = drafts[video_id]
        draft.label(entry.where, Label(entry.name("class"), "task", entry.integer("recipe_type")))
        for step in entry.rows("annotation"):
            draft.label(step.where, Label(step.name("label"), "action", step.integer("id") - 1), step.pair("segment"))
    return drafts.sources(VideoFolder(videos))
