"""LSMDC (Rohrbach et al., 2017). The times place a clip in its film; the distributed files are already cut."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.tables import read_headerless
from datamodules.formats.common.videos import VideoFolder

_COLUMNS = ("clip", "aligned start", "aligned end", "extracted start", "extracted end")
_NAMES = [f"LSMDC16_annos_{split}.csv" for split in ("training", "val", "test", "blindtest")]


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    for path in annotation_files(annotations, split, *_NAMES):
        for row in read_headerless(path, _COLUMNS, ["sentence"]):
            if not re.fullmatch(r"\d+(?:\.\d+){3}", row.get("aligned start")):
                raise UserError(
                    f"{row.where}: expected a time like 01.02.27.034 in column 2; check the file and format"
                )
            if "sentence" in row.cells:
                drafts[row.name("clip")].caption(row.where, row.get("sentence"))
            else:
                drafts[row.name("clip")].segment(row.where)
    return drafts.sources(VideoFolder(videos, usual=".avi"))
