"""ESC-50 (Piczak, 2015): 5 s recordings in five folds."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Label, Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import Row
from datamodules.formats.common.splits import fold_names, in_split
from datamodules.formats.common.tables import read_delimited
from datamodules.formats.common.videos import AUDIO_SUFFIXES, VideoFolder

_FOLDS = range(1, 6)


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    [path] = annotation_files(annotations, None, "esc50.csv")
    drafts = Drafts()
    for row in in_split(split, read_delimited(path, ("filename", "fold", "target", "category")), _splits_of, path):
        label = Label(row.name("category"), "sound", row.integer("target"))
        drafts[posixpath.splitext(row.name("filename"))[0]].label(row.where, label)
    return drafts.sources(VideoFolder(videos, AUDIO_SUFFIXES, ".wav"))


def _splits_of(row: Row) -> list[str]:
    return [name for fold in _FOLDS for name in fold_names("test" if fold == row.integer("fold") else "train", fold)]
