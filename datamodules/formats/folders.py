"""A folder for each class, `<class>/<file>` or `<split>/<class>/<file>`, of videos, sounds or pictures."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Source
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.files import list_files
from datamodules.formats.common.splits import SPLIT_WORD, in_split, refuse_split
from datamodules.formats.common.videos import AUDIO_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    if not annotations.is_dir():
        raise UserError(f"{annotations} is a file; for a folder per class, leave out --annotations")
    names = _media(annotations)
    # A folder called "train" is a class if it holds its files directly and lies among other classes.
    folders = {tuple(name.lower().split("/")[:-1][:2]) for name in names if "/" in name}
    like_splits = {parts for parts in folders if SPLIT_WORD.fullmatch(parts[0])}
    has_splits = like_splits == folders or any(len(parts) > 1 for parts in like_splits)
    depth = 1 if has_splits else 0
    class_of = {name: parts[depth] for name in names if len(parts := name.split("/")) > depth + 1}
    if names and not class_of:
        raise UserError(f"{annotations} has no folder for each class; name the folder that holds those folders")
    if not has_splits:
        refuse_split(split, annotations)
    # Counted over all splits, so that a class keeps its index where a split lacks another.
    labels = {name: Label(name, index=index) for index, name in enumerate(sorted(set(class_of.values())))}
    stems = Counter(posixpath.splitext(name)[0] for name in names)
    for name in in_split(split, names, lambda name: name.split("/")[:-1][:1], annotations):
        draft, stem = Draft(), posixpath.splitext(name)[0]
        if name in class_of:
            draft.label(name, labels[class_of[name]])
        else:
            draft.drop(str(annotations / name), "the file is in no class's folder")
        yield draft.to_source(stem if stems[stem] == 1 and stem not in class_of else name, annotations / name)


def _media(folder: Path) -> list[str]:
    """A sound or a picture named like a video is its sound track or its thumbnail."""
    parts = [posixpath.splitext(name) for name in list_files(folder)]
    videos = {stem for stem, suffix in parts if suffix.lower() in VIDEO_SUFFIXES}
    others = AUDIO_SUFFIXES | PICTURE_SUFFIXES
    return sorted(
        stem + suffix for stem, suffix in parts if suffix.lower() in (VIDEO_SUFFIXES if stem in videos else others)
    )
