"""HowTo100M (Miech et al., 2019): one `caption.json`, or MIL-NCE's folder with a CSV file for each video."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.errors import UserError
from datamodules.formats.common.captions import CaptionList
from datamodules.formats.common.files import json_field, list_files, read_json
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.tables import read_delimited
from datamodules.formats.common.times import parse_seconds, uses_decimal_comma
from datamodules.formats.common.videos import VideoFolder
from datamodules.record import Source

_COLUMNS = ("start", "end", "text")
_VIDEO_LIST = "howto100m_v1.csv"


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    refuse_split(split, annotations)
    if annotations.is_dir():
        narrations = _read_folder(annotations)
    elif annotations.suffix.lower() == ".csv":
        narrations = iter([(annotations.stem, _read_csv(annotations))])
    else:
        narrations = _read_json(annotations)
    folder = VideoFolder(videos)
    for video_id, captions in narrations:
        yield captions.to_source(video_id, folder.find(video_id))


def _read_json(path: Path) -> Iterator[tuple[str, CaptionList]]:
    document = read_json(path)
    if not isinstance(document, dict):
        raise UserError(f"{path} is not an object keyed by video id; name HowTo100M's caption.json")
    for video_id in sorted(document):
        where = f"{path}, video {video_id!r}"
        entry = document.pop(video_id)  # Frees memory as fast as the caller's records take it.
        starts, ends, texts = (json_field(entry, column, list, where) for column in _COLUMNS)
        if not len(starts) == len(ends) == len(texts):
            raise UserError(
                f"{where}: found {len(starts)} starts, {len(ends)} ends and {len(texts)} texts; "
                "make the three lists equally long"
            )
        captions = CaptionList()
        for index, (start, end, text) in enumerate(zip(starts, ends, texts, strict=True)):
            place = f"{where}, text[{index}]"
            captions.add(place, text, (parse_seconds(start, place), parse_seconds(end, place)))
        yield video_id, captions


def _read_folder(annotations: Path) -> Iterator[tuple[str, CaptionList]]:
    names: dict[str, str] = {}
    for name in sorted(list_files(annotations)):
        filename = name.rpartition("/")[2]
        if filename.lower().endswith(".csv") and filename.lower() != _VIDEO_LIST:
            video_id = filename.rpartition(".")[0]
            if names.setdefault(video_id, name) != name:
                raise UserError(f"{annotations} holds both {names[video_id]} and {name} for one video; keep one")
    if not names:
        raise UserError(
            f"{annotations} holds no <video id>.csv caption files; name their folder, or caption.json itself"
        )
    for video_id in sorted(names):
        yield video_id, _read_csv(annotations / names[video_id])


def _read_csv(path: Path) -> CaptionList:
    rows = list(read_delimited(path, required=_COLUMNS))
    decimal_comma = uses_decimal_comma(row.cells[column] for row in rows for column in ("start", "end"))
    captions = CaptionList()
    for where, cells in rows:
        span = parse_seconds(cells["start"], where, decimal_comma), parse_seconds(cells["end"], where, decimal_comma)
        captions.add(where, cells["text"], span)
    return captions
