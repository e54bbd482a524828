"""Annotation readers: each turns one dataset's files into records paired with their videos."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats import folders, howto100m, subtitles, table, videofolder, whisper
from datamodules.formats import videos as unannotated
from datamodules.formats.actions import ava, charades, coin, crosstask, hmdb51, kinetics, salads, ucf101
from datamodules.formats.captions import (
    activitynet_captions,
    didemo,
    lsmdc,
    msrvtt,
    msvd,
    pictures,
    tgif,
    webvid,
    youcook2,
)
from datamodules.formats.questions import how2, msrvtt_qa, tgif_qa, tv, violin
from datamodules.formats.sound import audioset, cmu_mosi, esc50
from datamodules.formats.web import alivol, hdvila, internvid, openvid, panda70m, vatex

__all__ = ["FORMATS", "TAR_FORMAT", "Reader", "read_annotations"]

Reader = Callable[[Path, Path, str | None], Iterator[Source]]
"""Takes the annotations, the videos folder and the split."""

FORMATS: dict[str, Reader] = {
    "50salads": salads.read,
    "activitynet_captions": activitynet_captions.read,
    "alivol": alivol.read,
    "audioset": audioset.read,
    "ava": ava.read,
    "charades": charades.read,
    "charades_sta": charades.read_queries,
    "cmu_mosi": cmu_mosi.read,
    "coco": pictures.read_coco,
    "coin": coin.read,
    "crosstask": crosstask.read,
    "didemo": didemo.read,
    "esc50": esc50.read,
    "folders": folders.read,
    "hdvila": hdvila.read,
    "hmdb51": hmdb51.read,
    "how2qa": how2.read_questions,
    "how2r": how2.read_queries,
    "howto100m": howto100m.read,
    "internvid": internvid.read,
    "kinetics": kinetics.read,
    "lsmdc": lsmdc.read,
    "msrvtt": msrvtt.read,
    "msrvtt_mc": msrvtt_qa.read_choices,
    "msrvtt_qa": msrvtt_qa.read,
    "msvd": msvd.read,
    "openvid": openvid.read,
    "panda70m": panda70m.read,
    "subtitles": subtitles.read,
    "table": table.read,
    "tgif": tgif.read,
    "tgif_qa": tgif_qa.read,
    "tv_subtitles": tv.read_subtitles,
    "tvc": tv.read_captions,
    "tvqa": tv.read_questions,
    "tvr": tv.read_queries,
    "ucf101": ucf101.read,
    "vatex": vatex.read_english,
    "vatex_zh": vatex.read_chinese,
    "videofolder": videofolder.read,
    "videos": unannotated.read,
    "violin": violin.read,
    "visual_genome": pictures.read_visual_genome,
    "webvid": webvid.read,
    "whisper": whisper.read,
    "youcook2": youcook2.read,
}

TAR_FORMAT = "webdataset"
"""`prepare` takes this too. It has no reader here, as its captions lie in tars."""

_STORED_BESIDE_VIDEOS = {"folders", "subtitles", "videofolder", "videos", "whisper"}
_WITH_COLUMNS = {"table": table.read, "videofolder": videofolder.read}


def read_annotations(
    format: str,
    annotations: Path | None,
    videos: Path,
    split: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
) -> Iterator[Source]:
    """Yield each annotated video once, in a fixed order. A missing video comes with the path where it was expected.

    `columns` maps the fields of the `table` and `videofolder` formats to the table's own column names.
    Wrong arguments raise `UserError` at once; a fault deep in the annotations may raise it during iteration.
    """
    if format == TAR_FORMAT:
        raise UserError(f"the {format} format has no annotation files, so only `prepare` reads it")
    if format not in FORMATS:
        raise UserError(f"unknown format {format!r}; use one of {', '.join(sorted([*FORMATS, TAR_FORMAT]))}")
    if not videos.is_dir():
        problem = "is a file" if videos.exists() else "does not exist"
        raise UserError(f"{videos} {problem}; give --videos the folder that holds the videos")
    if annotations is None:
        if format not in _STORED_BESIDE_VIDEOS:
            raise UserError(f"the {format} format needs an annotation file; name it with --annotations")
        annotations = videos
    if not annotations.exists():
        raise UserError(f"{annotations} does not exist; check the path given to --annotations")

    if columns and format not in _WITH_COLUMNS:
        raise UserError(f"the {format} format has fixed columns; leave out --columns, or use the table format")

    sources = (
        _WITH_COLUMNS[format](annotations, videos, split, columns)
        if columns
        else FORMATS[format](annotations, videos, split)
    )
    first = next(sources, None)
    if first is None:
        raise UserError(f"{annotations} holds no records in the {format} format; check the path and the format")
    return chain([first], sources)
