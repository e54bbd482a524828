"""Clips of YouTube uploads, which a user has either cut out or kept in the whole upload."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from datamodules.core.errors import UserError
from datamodules.core.record import Source, Span
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.rows import Row
from datamodules.formats.common.videos import VideoFolder
from datamodules.formats.web.downloads import Download, downloads
from datamodules.formats.web.grouping import grouped

_ID = re.compile(r"[\w-]+")


class Clip(NamedTuple):
    where: str
    span: Span
    text: object
    name: str | None = None
    """The stem of its cut file, where the dataset names one."""
    is_withheld: bool = False
    """Whether the dataset gives no text, so that the clip is only a segment."""


def upload_of(row: Row, key: str) -> str:
    if not _ID.fullmatch(upload := row.name(key)):
        raise UserError(
            f"{row.where}: the {key} {upload!r} is not a YouTube id; write the id alone. "
            "A spreadsheet destroys ids that begin with '-', so start from the file as it was published"
        )
    return upload


def clip_sources(rows: Iterable[tuple[str, list[Clip]]], videos: Path) -> Iterator[Source]:
    """`rows` pairs uploads with some of their clips, in any order. A clip that is listed twice counts once."""
    folder = VideoFolder(videos)
    parts: Iterable[tuple[str, list[Clip] | Download]] = chain(rows, downloads(folder))
    for upload, found in grouped(parts):
        lists = [part for part in found if isinstance(part, list)]
        if lists:
            numbered = [part for part in found if isinstance(part, Download)]
            yield from _sources(upload, chain.from_iterable(lists), numbered, folder)


def _sources(upload: str, listed: Iterable[Clip], numbered: list[Download], folder: VideoFolder) -> Iterator[Source]:
    clips: dict[str, dict[str, Clip]] = {}
    for clip in sorted(listed, key=lambda clip: clip.span):
        clips.setdefault(_clip_id(upload, clip.span), {}).setdefault(repr(clip.text), clip)
    downloaded = {_clip_id(upload, span) if span else upload: folder.root / name for name, span in numbered}
    cuts = {
        clip_id: downloaded.get(clip_id) or folder.first(*_names(upload, same.values()), clip_id)
        for clip_id, same in clips.items()
    }
    if not (cuts and all(cuts.values())):
        whole = downloaded.get(upload) or folder.find(upload)
        # With some clips uncut, the upload serves them all, so that no footage is stored twice.
        if not any(cuts.values()) or os.path.isfile(whole):  # noqa: PTH113 (Path.is_file may raise)
            yield _whole(upload, [clip for same in clips.values() for clip in same.values()], whole)
            return
    for clip_id, same in clips.items():
        path = cuts[clip_id] or folder.root / f"{clip_id}.mp4"
        yield _draft(same.values(), is_timed=False).to_source(clip_id, path)


def _whole(upload: str, clips: list[Clip], path: Path) -> Source:
    spans = {clip.span for clip in clips}
    # The only clip of an upload is often saved under the upload's id. `Record.fitted_to` tells by the duration.
    excerpt = next((span for span in spans if len(spans) == 1 and 0 <= span[0] < span[1]), None)
    return _draft(clips, is_timed=excerpt is None).to_source(upload, path, excerpt=excerpt)


def _draft(clips: Iterable[Clip], is_timed: bool) -> Draft:
    draft = Draft()
    for clip in clips:
        span = clip.span if is_timed else None
        if clip.is_withheld:
            draft.segment(clip.where, span)
        else:
            draft.caption(clip.where, clip.text, span)
    return draft


def _clip_id(upload: str, span: Span) -> str:
    """In the form by which `--exclude` knows a clip's upload."""
    return f"{upload}_{1000 * span[0]:.0f}_{1000 * span[1]:.0f}"


def _names(upload: str, clips: Iterable[Clip]) -> list[str]:
    return [clip.name or f"{upload}_{_clock(clip.span[0])}_{_clock(clip.span[1])}" for clip in clips]


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds, 3), 60)
    return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{rest:06.3f}"
