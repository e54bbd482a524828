"""A user's own table of captions, questions or labels, with a column that names each row's file."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.rows import Row
from datamodules.formats.common.splits import match_split
from datamodules.formats.common.times import uses_decimal_comma
from datamodules.formats.common.videos import VideoFolder, has_video_suffix, strip_video_suffix
from datamodules.formats.table_fields import Layout, add_row

_NUMERIC = ("start", "end", "duration", "score", "fps")
_URL_OR_DRIVE = re.compile(r"[a-z][a-z0-9+]*://|[a-z]:/", re.IGNORECASE)


def read(
    annotations: Path, videos: Path, split: str | None, columns: Mapping[str, str] | None = None
) -> Iterator[Source]:
    # The file is read again for each question about it, since ten million rows are too many to hold.
    rows = Layout(annotations, columns or {}).rows
    first_row = next(rows(), None)
    if first_row is None:
        return
    numbers = [name for name in first_row.cells if name.partition(".")[0] in _NUMERIC]
    decimal_comma = bool(numbers) and uses_decimal_comma(row.cells.get(name) for row in rows() for name in numbers)
    spellings = None if split is None else match_split(split, map(_split_of, rows()), annotations)

    def chosen_rows() -> Iterator[Row]:
        return (row for row in rows() if spellings is None or _split_of(row) in spellings)

    folder = VideoFolder(videos)
    files = _locate({_video_name(row, videos) for row in chosen_rows()}, folder)
    elsewhere = {}
    if lost := sorted({name for name in files.values() if not _is_file(videos / name)}):
        # A file that the table names, in any split, never stands in for another.
        names = {str(row.cells["video"]).strip().replace("\\", "/") for row in rows()} | set(files.values())
        elsewhere = _search(lost, {strip_video_suffix(posixpath.normpath(name)) for name in names}, folder)
    drafts = Drafts()
    given_ids: dict[str, str] = {}
    owners: dict[str, str] = {}
    for row in chosen_rows():
        name = files[_video_name(row, videos)]
        add_row(drafts[name], row, decimal_comma)
        if "record_id" in first_row.cells:
            record_id = row.name("record_id")
            if given_ids.setdefault(name, record_id) != record_id or owners.setdefault(record_id, name) != name:
                raise UserError(
                    f"{row.where}: an earlier row pairs the record_id {record_id!r} or the file {name!r} differently; "
                    "give each file one id of its own"
                )

    stems = {name: _without_extension(name, videos) for name in drafts}
    stem_counts = Counter(stems.values())
    for name, stem in stems.items():
        collides = stem_counts[stem] > 1 or stem in drafts
        yield drafts[name].to_source(
            given_ids.get(name, name if collides else stem), videos / elsewhere.get(name, name)
        )


def _split_of(row: Row) -> str:
    value = row.cells.get("split")
    return "" if value is None else str(value)


def _video_name(row: Row, videos: Path) -> str:
    """The row's video as a normalised path relative to the videos folder."""
    value = row.cells["video"]
    if type(value) not in (str, int) or not str(value).strip():
        raise UserError(f"{row.where}: the video is {value!r}; give every row the path of its video")
    written = str(value).strip().replace("\\", "/")
    name = posixpath.normpath(written)
    if posixpath.isabs(name):
        # Either spelling of a linked folder is inside it.
        roots = (videos.absolute(), videos.resolve())
        name = next(
            (Path(name).relative_to(root).as_posix() for root in roots if Path(name).is_relative_to(root)), ".."
        )
    if name.partition("/")[0] in (".", "..") or _URL_OR_DRIVE.match(written):
        raise UserError(
            f"{row.where}: the video {value!r} is not inside {videos}; write a path relative to that folder"
        )
    return name


def _locate(names: Collection[str], folder: VideoFolder) -> dict[str, str]:
    """Map each name to its file, which may have another extension, or to itself if there is none."""
    extensions_listed = Counter(strip_video_suffix(name) for name in names if has_video_suffix(name))
    files = {}
    for name in sorted(names):
        stem = strip_video_suffix(name)
        # A table that lists both a.mp4 and a.avi means two videos: one never stands in for the other.
        is_distinguished = name != stem and extensions_listed[stem] > 1
        if is_distinguished or _is_file(folder.root / name):
            files[name] = name
        else:
            files[name] = folder.match(posixpath.basename(stem), posixpath.dirname(stem)) or name
    return files


def _search(names: list[str], listed: set[str], folder: VideoFolder) -> dict[str, str]:
    """The files that have these names' stems in a subfolder or after a title. `listed` has the table's own stems."""
    taken = {name for name in folder.names() if strip_video_suffix(name) in listed}
    found = {}
    for name in names:
        place, stem = posixpath.split(strip_video_suffix(name))
        if file := folder.search(stem, place, taken):
            found[name] = file
            taken.add(file)
    return found


def _without_extension(name: str, videos: Path) -> str:
    """In the name of a missing file, an unknown ending such as `.v2` may be part of the id."""
    return posixpath.splitext(name)[0] if has_video_suffix(name) or _is_file(videos / name) else name


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on an overlong name)
