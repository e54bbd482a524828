"""VATEX (Wang et al., 2019): ten English and ten Chinese captions for each of its Kinetics-600 clips."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source, Span
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.excerpts import cut_names
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import Row, read_entries
from datamodules.formats.common.splits import splits_in_name
from datamodules.formats.common.videos import VideoFolder

_log = logging.getLogger(__name__)

_CLIP_ID = re.compile(r"(.+)_(\d{6})_(\d{6})")


def read_english(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    return _read(annotations, videos, split, "enCap")


def read_chinese(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    return _read(annotations, videos, split, "chCap")


def _read(annotations: Path, videos: Path, split: str | None, key: str) -> Iterator[Source]:
    clips: dict[str, Row] = {}
    for path in annotation_files(annotations, split, "vatex_*.json", splits_of=_splits):
        for clip_id, entry in _entries(path, key).items():
            # The public test set was released twice, at first without its captions.
            if clip_id not in clips or not clips[clip_id].has(key):
                clips[clip_id] = entry
    parts = {clip_id: _CLIP_ID.fullmatch(clip_id) for clip_id in clips}
    counts = Counter(found[1] for found in parts.values() if found)
    folder = VideoFolder(videos)
    for clip_id, entry in clips.items():
        video, span, excerpt = folder.find(clip_id), None, None
        if (found := parts[clip_id]) and not _is_file(video):
            upload, times = found[1], (float(found[2]), float(found[3]))
            if cut := folder.first(*cut_names(upload, times)):
                video = cut
            elif _is_file(whole := folder.find(upload)):
                # A file that has to serve several clips can only be the whole upload. Else its duration tells.
                is_alone = counts[upload] == 1 and times[0] < times[1]
                video, span, excerpt = (whole, None, times) if is_alone else (whole, times, None)
        yield _draft(entry, key, span).to_source(clip_id, video, excerpt=excerpt)


def _splits(path: Path) -> list[str]:
    name = path.name.lower()
    return ["private_test"] if "private" in name else splits_in_name(path) + ["public_test"] * ("public" in name)


def _entries(path: Path, key: str) -> dict[str, Row]:
    entries: dict[str, Row] = {}
    for entry in read_entries(path):
        if entries.setdefault(clip_id := entry.name("videoID"), entry) is not entry:
            raise UserError(f"{entry.where}: the clip {clip_id!r} is described twice; keep one")
    if entries and not any(key in entry.cells for entry in entries.values()):
        _log.warning("%s holds no %s, so its clips are stored without captions", path, key)
        return entries
    for entry in entries.values():
        entry.get(key, list)
    return entries


def _draft(entry: Row, key: str, span: Span | None) -> Draft:
    draft = Draft()
    if key not in entry.cells:
        draft.segment(entry.where, span)
    for index, text in enumerate(entry.cells.get(key, ())):
        draft.caption(f"{entry.where}, {key}[{index}]", text, span)
    return draft


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on an overlong name)
