"""Hugging Face's `videofolder`: metadata tables that name the files beside them, or else a folder for each class."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Source
from datamodules.formats import table
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.locating import folder_of, side_files
from datamodules.formats.common.splits import match_split
from datamodules.formats.common.tables import column_name, has_columns
from datamodules.formats.common.videos import VideoFolder, strip_video_suffix

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_COLUMNS = ("file_name", "video_file_name")
_TEXT_COLUMNS = ("caption", "captions", "text", "prompt", "description")
# The words that the `datasets` library looks for in a folder's name.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

_Found = Iterable[tuple[str, Source | None]]
"""Each source with its split, which may be empty. None stands for a table of another split, which is not read."""


def read(
    annotations: Path, videos: Path, split: str | None, columns: Mapping[str, str] | None = None
) -> Iterator[Source]:
    wanted = None if split is None else _canonical(split)
    tables = side_files(annotations, *_METADATA) if annotations.is_dir() else [annotations]
    if not tables and (columns or annotations.resolve() != videos.resolve()):
        raise UserError(
            f"{annotations} holds no {' or '.join(_METADATA)}; add one, or leave out --annotations and --columns"
        )
    found = _from_tables(tables, annotations, videos, split, columns or {}) if tables else _from_classes(videos)
    present, ids = set(), set()
    for name, source in found:
        present.add(name)
        if source and wanted in (None, name):
            if source.record.video_id in ids:
                raise UserError(f"two tables under {annotations} describe {source.path}; keep it in one")
            ids.add(source.record.video_id)
            yield source
    if wanted is not None:
        match_split(wanted, present, annotations)


def _split_of(folder: str) -> str:
    return next((_SPLITS[word] for word in re.split(r"[-._ 0-9/]", folder.lower()) if word in _SPLITS), "")


def _canonical(split: str) -> str:
    return _SPLITS.get(split.strip().lower(), split.strip().lower())


def _from_tables(
    tables: list[Path], annotations: Path, videos: Path, split: str | None, columns: Mapping[str, str]
) -> _Found:
    """The split is told by the table's folder, else by its `split` column, else by each video's folder."""
    for path in tables:
        subfolder = _subfolder(path, annotations, videos)
        folder, own = videos / subfolder, _split_of(subfolder)
        if own and split is not None and own != _canonical(split):
            yield own, None
            continue
        given = _columns(path, columns)
        chosen = split if not own and has_columns(path, column_name(given.get("split", "split"))) else None
        for source in table.read(path, folder, chosen, given):
            name = own or (
                _canonical(chosen) if chosen else _split_of(source.path.parent.relative_to(folder).as_posix())
            )
            record = replace(source.record, video_id=posixpath.join(subfolder, source.record.video_id))
            yield name, replace(source, record=record)


def _subfolder(path: Path, annotations: Path, videos: Path) -> str:
    """The folder under `videos` that a table's names start from: its own, or its like if the tables lie apart."""
    # The Hub's cache links each file to a blob, so only the folder is resolved.
    here, top = path.parent.resolve(), videos.resolve()
    inside = here.relative_to(top) if here.is_relative_to(top) else path.parent.relative_to(folder_of(annotations))
    return "/".join(inside.parts)


def _columns(path: Path, columns: Mapping[str, str]) -> dict[str, str]:
    """The user's mapping, and for the video and the caption the first usual column that it leaves free."""
    given = {field.strip().lower(): column for field, column in columns.items()}
    claimed = set(map(column_name, given.values()))
    if "video" not in given:
        given["video"] = next((name for name in _FILE_COLUMNS if has_columns(path, name)), _FILE_COLUMNS[0])
    if "caption" not in given:
        usual = [name for name in _TEXT_COLUMNS if name not in claimed and has_columns(path, name)]
        given |= {"caption": usual[0]} if usual else {}
    return given


def _from_classes(videos: Path) -> _Found:
    """A video's class is the folder that holds it, and its split is told by the folders above that."""
    names = VideoFolder(videos).names()
    folders = {name: posixpath.split(posixpath.dirname(name)) for name in names}
    classes = sorted({label for _, label in folders.values()} - {""})
    if len(classes) < 2 or all(label.lower() in _SPLITS for label in classes):
        raise UserError(
            f"{videos} holds neither a {' or '.join(_METADATA)} nor a folder of videos for each class; "
            "add one, or use the videos format"
        )
    labels = {name: Label(name, index=index) for index, name in enumerate(classes)}
    stems = Counter(map(strip_video_suffix, names))
    for name, (above, label) in folders.items():
        draft, stem = Draft(), strip_video_suffix(name)
        if label:
            draft.label(name, labels[label])
        else:
            draft.drop(str(videos / name), "the file is in no class's folder")
        yield _split_of(above), draft.to_source(stem if stems[stem] == 1 else name, videos / name)
