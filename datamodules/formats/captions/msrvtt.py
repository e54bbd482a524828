"""MSR-VTT (Xu et al., 2016): the `videodatainfo` files, the 7K and 9K lists, and the 1k-A list (Yu et al., 2018)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.classes import Classes
from datamodules.formats.common.drafts import Draft, Drafts
from datamodules.formats.common.files import content_suffix
from datamodules.formats.common.locating import annotation_files, needed_file, side_file, side_files
from datamodules.formats.common.rows import read_document, read_matches
from datamodules.formats.common.splits import in_split, splits_in_name
from datamodules.formats.common.tables import has_columns, read_delimited
from datamodules.formats.common.videos import VideoFolder
from datamodules.formats.questions import msrvtt_qa

_LISTS = {"7k": "*train.7k.csv", "9k": "*train.9k.csv", "1k-a": "*jsfusion_test.csv"}


@dataclass(slots=True)
class _Clip:
    split: str
    category: int
    draft: Draft


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    name = annotations.name.lower()
    listed = (split or "").strip().lower()
    is_table = content_suffix(annotations) in (".csv", ".tsv") and not annotations.is_dir()
    if is_table and has_columns(annotations, "video_id", "sentence"):
        return _read_test_list(annotations, videos, None if listed == "1k-a" else split)
    if is_table:
        if listed not in _LISTS or listed not in name:
            in_split(split, [annotations], splits_in_name, annotations)
        return _read_clips(annotations.parent, videos, None, annotations)
    if not annotations.is_dir() and (
        content_suffix(annotations) == ".jsonl" or re.search(r"(?<![a-z])qa(?![a-z])", name)
    ):
        return msrvtt_qa.read(annotations, videos, split)
    if listed == "1k-a":
        return _read_test_list(needed_file(annotations, _LISTS[listed]), videos, None)
    if listed in _LISTS:
        return _read_clips(annotations, videos, None, needed_file(annotations, _LISTS[listed]))
    return _read_clips(annotations, videos, split, None)


def _read_clips(annotations: Path, videos: Path, split: str | None, id_list: Path | None) -> Iterator[Source]:
    listed = list(read_delimited(id_list, ["video_id"])) if id_list else None
    names = side_file(annotations, "category.txt")
    entries = read_matches(names, r"(?P<name>.+?)\s+(?P<number>\d+)", "music 0") if names else ()
    categories = Classes(
        "category", names, ((row.name("number"), row.name("name"), row.integer("number")) for row in entries)
    )
    clips: dict[str, _Clip] = {}
    # UniVL's MSRVTT_data.json repeats both official files.
    is_official = side_files(annotations, "*videodatainfo*.json") or not side_files(annotations, "msrvtt_data.json")
    for path in annotation_files(annotations, None, "*videodatainfo*.json" if is_official else "msrvtt_data.json"):
        more = _read_videodatainfo(path, categories)
        if repeated := clips.keys() & more.keys():
            raise UserError(f"{min(repeated)} is in {path} and in another file of that folder; name one file")
        clips |= more
    for row in listed or ():
        if row.name("video_id") not in clips:
            raise UserError(
                f"{row.where}: {row.name('video_id')} is not described in {annotations}; "
                "name a folder that holds the list and both videodatainfo files"
            )
    chosen = clips if listed is None else dict.fromkeys(row.name("video_id") for row in listed)
    folder = VideoFolder(videos)
    for video_id in in_split(split, chosen, lambda video_id: [clips[video_id].split], annotations):
        clip = clips[video_id]
        yield clip.draft.to_source(video_id, folder.find(video_id), labels={"category": clip.category})


def _read_videodatainfo(path: Path, categories: Classes) -> dict[str, _Clip]:
    document = read_document(path)
    clips: dict[str, _Clip] = {}
    # An entry's `start time` and `end time` place the clip in its YouTube upload: they do not time its captions.
    for entry in document.rows("videos"):
        video_id, category = entry.name("video_id"), entry.integer("category")
        if video_id in clips:
            raise UserError(f"{entry.where}: the id {video_id!r} is repeated; list each video once")
        clips[video_id] = _Clip(entry.name("split"), category, Draft())
        clips[video_id].draft.label(entry.where, categories.label(entry.where, str(category), category))
    for entry in document.rows("sentences"):
        if (video_id := entry.name("video_id")) not in clips:
            raise UserError(f"{entry.where}: {video_id!r} is not listed under 'videos'; add it or remove its sentences")
        clips[video_id].draft.caption(entry.where, entry.get("caption"))
    return clips


def _read_test_list(path: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    for row in in_split(split, read_delimited(path, ("video_id", "sentence")), lambda _: ["test"], path):
        drafts[row.name("video_id")].caption(row.where, row.get("sentence"))
    return drafts.sources(VideoFolder(videos))
