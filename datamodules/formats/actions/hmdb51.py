"""HMDB51 (Kuehne et al., 2011): for each class and fold, a list that flags every clip as train, test or unused."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import read_matches
from datamodules.formats.common.splits import fold_names, in_split
from datamodules.formats.common.videos import VideoFolder, strip_video_suffix

_PARTS = {"1": "train", "2": "test", "0": "unused"}


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    clips = []
    for path in annotation_files(annotations, None, "*_test_split?.txt"):
        if not (name := re.match(r"(.+)_test_split(\d)", path.name, re.IGNORECASE)):
            raise UserError(f"{path} does not tell its class; keep the distributed name, such as wave_test_split1.txt")
        for row in read_matches(path, r"(?P<file>.+?)\s+(?P<flag>[012])", "clip.avi 1"):
            clips.append((row, Label(name[1], "action"), fold_names(_PARTS[row.get("flag")], int(name[2]))))
    drafts = Drafts()
    for row, label, _ in in_split(split, clips, lambda clip: clip[2], annotations):
        drafts[strip_video_suffix(row.name("file"))].label(row.where, label)
    return drafts.sources(VideoFolder(videos, usual=".avi"), lambda video_id: [f"hmdb51_{video_id}"])
