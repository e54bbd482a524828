"""Kinetics-400, 600 and 700 (Kay et al., 2017): one labelled excerpt of a YouTube upload on each row."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Label, Source, Span
from datamodules.formats.common.classes import Classes
from datamodules.formats.common.excerpts import excerpt_sources
from datamodules.formats.common.files import read_lines
from datamodules.formats.common.locating import annotation_files, side_files
from datamodules.formats.common.splits import in_split, splits_in_name
from datamodules.formats.common.tables import read_delimited
from datamodules.formats.common.videos import VideoFolder

_NAMES = ("*train.csv", "*val.csv", "*validate.csv", "*test.csv")


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    clips = [
        (row, [row.name("split")] if row.has("split") else splits_in_name(path))
        for path in annotation_files(annotations, None, *_NAMES)
        for row in read_delimited(path, ("youtube_id", "time_start", "time_end"), ("label", "split"))
    ]
    rows = [row for row, _ in in_split(split, clips, lambda clip: clip[1], annotations)]
    actions = _classes(annotations, {row.name("label") for row, _ in clips if row.has("label")})
    excerpts: dict[tuple[str, Span], tuple[str, list[Label]]] = {}
    for row in rows:
        _, labels = excerpts.setdefault((row.name("youtube_id"), row.span("time_start", "time_end")), (row.where, []))
        if row.has("label"):
            labels.append(actions.label(row.where, row.name("label")))
    return excerpt_sources(excerpts, VideoFolder(videos))


def _classes(annotations: Path, used: set[str]) -> Classes:
    """The lists of the three editions lie together. The one meant is the shortest that lacks the fewest names."""
    lists = [
        Classes("action", path, ((name, name, index) for index, (_, name) in enumerate(read_lines(path))))
        for path in side_files(annotations, "label_map*.txt")
    ]
    return min(
        lists, key=lambda each: (sum(name not in each for name in used), len(each)), default=Classes("action", None)
    )
