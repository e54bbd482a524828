"""video2dataset's output: numbered files, each with a JSON note that gives its address and its span."""

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from datamodules.core.errors import UserError
from datamodules.core.record import Span
from datamodules.formats.common.rows import Row, read_document
from datamodules.formats.common.times import parse_span
from datamodules.formats.common.videos import VideoFolder
from datamodules.formats.web.lists import list_in

_log = logging.getLogger(__name__)

_NUMBERED = re.compile(r"\d+(?:_\d+)?")
_UPLOAD_IN_URL = re.compile(r".*?[?&]v=([\w-]+).*|[^?#]*/([\w-]+)/?(?:[?#].*)?")


class Download(NamedTuple):
    name: str
    span: Span | None
    """None for a whole upload."""


def downloads(folder: VideoFolder) -> Iterator[tuple[str, Download]]:
    """Each numbered file, with the id of its upload."""
    unreadable, example = 0, None
    for name in folder.names():
        stem = posixpath.splitext(name)[0]
        if not _NUMBERED.fullmatch(posixpath.basename(stem)):
            continue
        if os.path.isfile(note := folder.root / f"{stem}.json"):  # noqa: PTH113 (Path.is_file may raise)
            try:
                yield _read_note(read_document(note), name)
            except UserError as error:  # A killed downloader leaves a few among millions.
                unreadable, example = unreadable + 1, example or error
    if unreadable:
        _log.warning("%d numbered videos count as missing, since their notes are unreadable: %s", unreadable, example)


def _read_note(note: Row, name: str) -> tuple[str, Download]:
    if not (found := _UPLOAD_IN_URL.fullmatch(note.name("url"))):
        raise UserError(f"{note.where}: the url {note.name('url')!r} holds no video id")
    spans = list_in(note, "clips") if note.has("clips") else []
    if len(spans) > 1:
        raise UserError(f"{note.where}: found {len(spans)} clips for one file")
    return found[1] or found[2], Download(name, parse_span(spans[0], note.where) if spans else None)
