"""AudioSet (Gemmeke et al., 2017): 10 s excerpts of YouTube uploads, each with several sounds."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Label, Source, Span
from datamodules.formats.common.classes import Classes
from datamodules.formats.common.excerpts import excerpt_sources
from datamodules.formats.common.locating import annotation_files, side_file
from datamodules.formats.common.tables import read_delimited, read_headerless
from datamodules.formats.common.videos import AUDIO_SUFFIXES, VideoFolder

# A spreadsheet does not see the quote after ", ", and so saves each label in a cell of its own.
_MORE_CELLS = [f"label {number}" for number in range(2, 31)]
_ID = re.compile(r'[^\s,"]+')
_SPLITS = {"unbalanced_train": "train", "balanced_train": "train", "eval": "test"}


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    names = side_file(annotations, "class_labels_indices.csv")
    entries = read_delimited(names, ("index", "mid", "display_name")) if names else ()
    sounds = Classes(
        "sound", names, ((row.name("mid"), row.name("display_name"), row.integer("index")) for row in entries)
    )
    excerpts: dict[tuple[str, Span], tuple[str, list[Label]]] = {}
    for path in annotation_files(annotations, split, "*_segments.csv", splits_of=_splits_of):
        for row in read_headerless(path, ("id", "start", "end", "labels"), _MORE_CELLS, is_ragged=True):
            _, labels = excerpts.setdefault((row.name("id"), row.span()), (row.where, []))
            written = ",".join([row.name("labels"), *(row.cells.get(name, "") for name in _MORE_CELLS)])
            labels += [sounds.label(row.where, mid) for mid in _ID.findall(written)]
    return excerpt_sources(excerpts, VideoFolder(videos, AUDIO_SUFFIXES))


def _splits_of(path: Path) -> tuple[str, ...]:
    return next((names for names in _SPLITS.items() if names[0] in path.name.lower()), ())
