"""HowTo100M (Miech et al., 2019): one `caption.json`, or MIL-NCE's folder with a CSV file for each video."""

import posixpath
from collections.abc import Collection, Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Source
from datamodules.formats.common.classes import Classes
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.files import content_suffix, list_files
from datamodules.formats.common.locating import side_file
from datamodules.formats.common.rows import read_members
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.tables import has_columns, read_delimited
from datamodules.formats.common.times import parse_seconds, uses_decimal_comma
from datamodules.formats.common.videos import VideoFolder, strip_video_suffix

_COLUMNS = ("start", "end", "text")
_LIST_PREFIX = "howto100m_v"
_LIST_LABELS = {"category_1": "category", "category_2": "subcategory", "task_id": "task"}


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    refuse_split(split, annotations)
    if annotations.is_dir():
        narrations = _read_folder(annotations)
        if narrations is None:
            raise UserError(
                f"{annotations} holds no caption.json and no <video id>.csv caption files; name their folder"
            )
    elif content_suffix(annotations) != ".csv":
        narrations = _read_json(annotations)
    elif column := next((name for name in ("video_id", "video_path") if _is_list(annotations, name)), None):
        narrations = _read_list(annotations, column)
    else:
        narrations = iter([(annotations.stem, _read_csv(annotations))])
    folder = VideoFolder(videos)
    for video_id, draft in narrations:
        yield draft.to_source(video_id, folder.find(video_id))


def _is_list(path: Path, column: str) -> bool:
    return has_columns(path, column) and not has_columns(path, *_COLUMNS)


def _read_list(path: Path, column: str) -> Iterator[tuple[str, Draft]]:
    """The listed videos, with their categories and with the narration that lies under the list's folder."""
    classes = {name: Classes(kind, None) for name, kind in _LIST_LABELS.items()}
    listed: dict[str, tuple[Label, ...]] = {}
    for row in read_delimited(path, [column]):
        video_id = strip_video_suffix(posixpath.basename(row.name(column)))
        labels = (each.label(row.where, row.name(name)) for name, each in classes.items() if row.has(name))
        listed[video_id] = (*listed.get(video_id, ()), *labels)
    narrations = _read_folder(path.parent, listed)
    for video_id, draft in narrations or ((video_id, Draft()) for video_id in list(listed)):
        labels_of_video = listed.pop(video_id)
        # Among narrated videos, one with labels alone would be stored and then fail in pre-training.
        for label in labels_of_video if narrations is None or draft.has_items else ():
            draft.label(str(path), label)
        yield video_id, draft
    yield from ((video_id, Draft()) for video_id in listed)


def _read_folder(folder: Path, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Draft]] | None:
    names: dict[str, str] = {}
    for name in sorted(list_files(folder)):
        video_id, suffix = posixpath.splitext(posixpath.basename(name))
        is_wanted = not video_id.lower().startswith(_LIST_PREFIX) if wanted is None else video_id in wanted
        if suffix.lower() == ".csv" and is_wanted and names.setdefault(video_id, name) != name:
            raise UserError(f"{folder} holds both {names[video_id]} and {name} for one video; keep one")
    whole = None if names else side_file(folder, "caption.json") or side_file(folder, "raw_caption.json")
    if whole:
        return _read_json(whole, wanted)
    return ((video_id, _read_csv(folder / names[video_id])) for video_id in sorted(names)) if names else None


def _read_json(path: Path, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Draft]]:
    for video_id, entry in read_members(path):
        if wanted is not None and video_id not in wanted:
            continue
        starts, ends, texts = (entry.get(column, list) for column in _COLUMNS)
        if not len(starts) == len(ends) == len(texts):
            raise UserError(
                f"{entry.where}: found {len(starts)} starts, {len(ends)} ends and {len(texts)} texts; "
                "make the three lists equally long"
            )
        draft = Draft()
        for index, (start, end, text) in enumerate(zip(starts, ends, texts, strict=True)):
            where = f"{entry.where}, text[{index}]"
            draft.caption(where, text, (parse_seconds(start, where), parse_seconds(end, where)))
        yield video_id, draft


def _read_csv(path: Path) -> Draft:
    rows = list(read_delimited(path, required=_COLUMNS))
    decimal_comma = uses_decimal_comma(row.cells[column] for row in rows for column in ("start", "end"))
    draft = Draft()
    for row in rows:
        draft.caption(row.where, row.get("text"), row.span(decimal_comma=decimal_comma))
    return draft
