"""A user's own table, with the columns `video`, `caption` and optionally `start`, `end` and `split`."""

import os
import posixpath
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from datamodules.errors import UserError
from datamodules.formats.common.captions import CaptionList
from datamodules.formats.common.splits import match_split
from datamodules.formats.common.tables import Row, read_table
from datamodules.formats.common.times import is_no_time, parse_seconds, uses_decimal_comma
from datamodules.formats.common.videos import VideoFolder, has_video_suffix, strip_video_suffix
from datamodules.record import Source

_URL_OR_DRIVE = re.compile(r"[a-z][a-z0-9+]*://|[a-z]:/", re.IGNORECASE)


def read(
    annotations: Path, videos: Path, split: str | None, columns: Mapping[str, str] | None = None
) -> Iterator[Source]:
    # The file is read again for each question about it, since ten million rows are too many to hold.
    def rows() -> Iterator[Row]:
        mapped = {field: "_".join(column.lower().split()) for field, column in (columns or {}).items()}
        required = list(({"video": "video", "caption": "caption"} | mapped).values())
        for where, cells in read_table(annotations, required, optional=("start", "end", "split")):
            yield Row(where, cells | {field: cells[column] for field, column in mapped.items()})

    first_row = next(rows(), None)
    if first_row is None:
        return
    _refuse_misnamed_times(first_row, annotations)
    decimal_comma = "start" in first_row.cells and uses_decimal_comma(
        row.cells.get(column) for row in rows() for column in ("start", "end")
    )
    spellings = None if split is None else match_split(split, map(_split_of, rows()), annotations)

    def chosen_rows() -> Iterator[Row]:
        return (row for row in rows() if spellings is None or _split_of(row) in spellings)

    files = _locate({_video_name(row, videos) for row in chosen_rows()}, VideoFolder(videos))
    captions: defaultdict[str, CaptionList] = defaultdict(CaptionList)
    for row in chosen_rows():
        video_captions, span = captions[files[_video_name(row, videos)]], _span(row, decimal_comma)
        for text in _texts(row):
            video_captions.add(row.where, text, span)

    stems = {name: _without_extension(name, videos) for name in captions}
    stem_counts = Counter(stems.values())
    for name, stem in stems.items():
        collides = stem_counts[stem] > 1 or stem in captions
        yield captions[name].to_source(name if collides else stem, videos / name)


def _refuse_misnamed_times(row: Row, annotations: Path) -> None:
    """Ignoring `start_time` and `end_time` would quietly make every caption describe its whole video."""
    starts = [name for name in row.cells if re.search(r"(?<![a-z])(start|begin)", name)]
    ends = [name for name in row.cells if re.search(r"(?<![a-z])(end|stop)", name)]
    if starts and ends and "start" not in starts:
        raise UserError(
            f"{annotations} has the columns {starts[0]!r} and {ends[0]!r}; rename them to 'start' and 'end' "
            "if they time the captions within the video files, and remove them if not"
        )


def _split_of(row: Row) -> str:
    value = row.cells.get("split")
    return "" if value is None else str(value)


def _texts(row: Row) -> list[object]:
    caption = row.cells["caption"]
    texts = caption if isinstance(caption, list) and caption else [caption]
    if any(isinstance(text, dict) for text in texts):
        raise UserError(f"{row.where}: the caption is {reprlib.repr(caption)}; make it text or a list of texts")
    return texts


def _span(row: Row, decimal_comma: bool) -> tuple[float, float] | None:
    start, end = row.cells.get("start"), row.cells.get("end")
    if is_no_time(start) and is_no_time(end):
        return None
    if is_no_time(start) or is_no_time(end):
        found = f"an end, {end!r}, but no start" if is_no_time(start) else f"a start, {start!r}, but no end"
        raise UserError(f"{row.where}: found {found}; give both, or neither for a caption of the whole video")
    return parse_seconds(start, row.where, decimal_comma), parse_seconds(end, row.where, decimal_comma)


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


def _without_extension(name: str, videos: Path) -> str:
    """In the name of a missing file, an unknown ending such as `.v2` may be part of the id."""
    return posixpath.splitext(name)[0] if has_video_suffix(name) or _is_file(videos / name) else name


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on an overlong name)
