"""UCF101 (Soomro et al., 2012). The class is the folder's name, which file names may spell otherwise."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.classes import Classes
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files, side_file
from datamodules.formats.common.rows import read_matches
from datamodules.formats.common.splits import fold_names, splits_in_name
from datamodules.formats.common.videos import VideoFolder, strip_video_suffix

_LINE = r"(?P<class>[^/\\]+)[/\\](?P<file>\S+)(?:\s+(?P<number>\d+))?"


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    names = side_file(annotations, "classInd.txt")
    entries = read_matches(names, r"(?P<number>\d+)\s+(?P<name>\S+)", "1 ApplyEyeMakeup") if names else ()
    actions = Classes(
        "action", names, ((row.name("name"), row.name("name"), row.integer("number") - 1) for row in entries)
    )
    drafts = Drafts()
    for path in annotation_files(annotations, split, "trainlist0?.txt", "testlist0?.txt", splits_of=_splits_of):
        for row in read_matches(path, _LINE, "Archery/v_Archery_g08_c01.avi 3"):
            label = actions.label(row.where, row.name("class"))
            if label.index is not None and row.optional_integer("number") not in (None, label.index + 1):
                raise UserError(
                    f"{row.where}: {names} numbers {label.name} {label.index + 1}; use lists of one release"
                )
            drafts[strip_video_suffix(row.name("file"))].label(row.where, label)
    return drafts.sources(VideoFolder(videos, usual=".avi"))


def _splits_of(path: Path) -> list[str]:
    found = re.search(r"(train|test)list(\d+)", path.name.lower())
    return fold_names(found[1], int(found[2])) if found else splits_in_name(path)
