"""MSR-VTT (Xu et al., 2016): the official `videodatainfo` files, and the 1k-A test list (Yu et al., 2018)."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.errors import UserError
from datamodules.formats.common.captions import CaptionList
from datamodules.formats.common.files import content_suffix, json_field, list_files, read_json
from datamodules.formats.common.splits import match_split
from datamodules.formats.common.tables import read_delimited
from datamodules.formats.common.videos import VideoFolder
from datamodules.record import Source


@dataclass(slots=True)
class _Clip:
    split: str = "test"
    labels: dict[str, int] = field(default_factory=dict)
    captions: CaptionList = field(default_factory=CaptionList)


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    if annotations.is_dir():
        clips = _read_folder(annotations)
    elif content_suffix(annotations) in (".csv", ".tsv"):
        clips = _read_test_list(annotations)
    else:
        clips = _read_videodatainfo(annotations)
    if split is not None and clips:
        spellings = match_split(split, (clip.split for clip in clips.values()), annotations)
        clips = {video_id: clip for video_id, clip in clips.items() if clip.split in spellings}
    folder = VideoFolder(videos)
    for video_id, clip in clips.items():
        yield clip.captions.to_source(video_id, folder.find(video_id), clip.labels)


def _read_folder(annotations: Path) -> dict[str, _Clip]:
    names = [name for name in list_files(annotations) if "videodatainfo" in name.rpartition("/")[2].lower()]
    paths = [annotations / name for name in sorted(names) if content_suffix(Path(name)) == ".json"]
    if not paths:
        raise UserError(f"{annotations} holds no *videodatainfo.json file; name the annotation file itself")
    clips: dict[str, _Clip] = {}
    for path in paths:
        more = _read_videodatainfo(path)
        if repeated := clips.keys() & more.keys():
            raise UserError(f"{min(repeated)} is in {path} and in another file of that folder; name one file")
        clips |= more
    return clips


def _read_videodatainfo(path: Path) -> dict[str, _Clip]:
    document = read_json(path)
    clips: dict[str, _Clip] = {}
    # An entry's `start time` and `end time` place the clip in its YouTube upload: they do not time its captions.
    for index, entry in enumerate(json_field(document, "videos", list, str(path))):
        where = f"{path}, videos[{index}]"
        video_id = json_field(entry, "video_id", str, where).strip()
        if not video_id or video_id in clips:
            raise UserError(f"{where}: the id {video_id!r} is empty or repeated; list each video once, with its id")
        category = json_field(entry, "category", (int, float, str), where)
        digits = str(category).strip().removesuffix(".0")
        if not digits.isdecimal():
            raise UserError(f"{where}: the category is {category!r}; use its number from category.txt")
        clips[video_id] = _Clip(json_field(entry, "split", str, where), {"category": int(digits)})
    for index, entry in enumerate(json_field(document, "sentences", list, str(path))):
        where = f"{path}, sentences[{index}]"
        video_id = json_field(entry, "video_id", str, where).strip()
        if video_id not in clips:
            raise UserError(f"{where}: {video_id!r} is not listed under 'videos'; add it or remove its sentences")
        clips[video_id].captions.add(where, json_field(entry, "caption", object, where))
    return clips


def _read_test_list(path: Path) -> dict[str, _Clip]:
    clips: defaultdict[str, _Clip] = defaultdict(_Clip)
    for where, cells in read_delimited(path, required=("video_id", "sentence")):
        if not cells["video_id"]:
            raise UserError(f"{where}: the video_id is empty; fill it in or remove the row")
        clips[cells["video_id"]].captions.add(where, cells["sentence"])
    return clips
