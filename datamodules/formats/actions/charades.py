"""Charades (Sigurdsson et al., 2016) and the queries of Charades-STA (Gao et al., 2017)."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.classes import Classes
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.files import content_suffix
from datamodules.formats.common.locating import annotation_files, side_file
from datamodules.formats.common.rows import read_matches
from datamodules.formats.common.tables import read_delimited
from datamodules.formats.common.times import parse_span
from datamodules.formats.common.videos import VideoFolder

_ACTION = re.compile(r"(c\d+)\s+(\S+)\s+(\S+)")
_QUERY = r"(?P<id>\S+)\s+(?P<start>\S+)\s+(?P<end>[^\s#]+)\s*##(?P<text>.*)"


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    if content_suffix(annotations) == ".txt":
        return read_queries(annotations, videos, split)
    names = side_file(annotations, "Charades_v1_classes.txt")
    entries = read_matches(names, r"(?P<key>c(?P<number>\d+))\s+(?P<name>.+)", "c000 Holding a cup") if names else ()
    actions = Classes("action", names, ((row.name("key"), row.name("name"), row.integer("number")) for row in entries))
    drafts = Drafts()
    for path in annotation_files(annotations, split, "Charades_v1_*.csv"):
        for row in read_delimited(path, ("id", "descriptions", "actions")):
            draft = drafts[row.name("id")]
            for description in row.get("descriptions").split(";"):
                draft.caption(row.where, description)
            for action in filter(str.strip, row.get("actions").split(";")):
                if not (parts := _ACTION.fullmatch(action.strip())):
                    raise UserError(f"{row.where}: cannot read the action {action!r}; write it like 'c077 12.1 18.0'")
                label = actions.label(row.where, parts[1], int(parts[1][1:]))
                draft.label(row.where, label, parse_span([parts[2], parts[3]], row.where))
    return drafts.sources(VideoFolder(videos))


def read_queries(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    for path in annotation_files(annotations, split, "charades_sta_*.txt"):
        for row in read_matches(path, _QUERY, "3MSZA 24.3 30.4##a person sits."):
            drafts[row.name("id")].caption(row.where, row.get("text"), row.span())
    return drafts.sources(VideoFolder(videos))
