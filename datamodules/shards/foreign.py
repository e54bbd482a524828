"""Tars from other programs, such as video2dataset: the index that is kept for each, and their records."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from datamodules.core.errors import BadSample, UserError
from datamodules.core.files import parse_versioned
from datamodules.core.lazy import lazy
from datamodules.core.record import Caption, Record
from datamodules.core.skimming import Outline
from datamodules.io import cache
from datamodules.io.storage import Stat
from datamodules.media import open_video
from datamodules.shards.format.index import ShardIndex
from datamodules.shards.format.manifest import ShardEntry
from datamodules.shards.format.writer import Problem
from datamodules.shards.scanning import scan
from datamodules.shards.stored import StoredRecord
from datamodules.shards.stores import PipeStore, Store

FORMAT, FORMAT_VERSION = "vidlang-tar-index", 1
_CAPTION_FIELDS = ("caption", "captions", "text", "txt")


class ForeignRecord(StoredRecord):
    @lazy
    def record(self) -> Record:
        if self._described.duration:
            return self._described
        # The metadata may describe the upload that the video was cut from, so only the video can tell its length.
        with open_video(self.video_file()) as video:
            return replace(self._described, duration=video.info.duration)

    @lazy
    def outline(self) -> Outline:
        return self.record

    @lazy
    def checked_outline(self) -> Outline:
        return self.record

    @property
    def captions(self) -> tuple[Caption, ...]:
        return self._described.captions

    @lazy
    def _described(self) -> Record:
        video_id, text = unquote(self.key), self._text("txt")
        if text:
            return Record(video_id, (Caption(text),))
        try:
            fields = json.loads(self._text("json") or "{}")
        except (ValueError, RecursionError) as error:
            raise BadSample(f"its JSON member is damaged ({error})") from error
        fields = {name.lower(): value for name, value in fields.items()} if isinstance(fields, dict) else {}
        if fields.keys() >= {"video_id", "duration", "captions", "labels"}:  # A prepared tar without its manifest.
            return replace(Record.from_json(self.read(*self.members["json"])), video_id=video_id)
        found: Any = next((fields[name] for name in _CAPTION_FIELDS if fields.get(name)), [])
        texts = found if isinstance(found, list) else [found]
        if not all(isinstance(text, str) for text in texts):
            raise BadSample("the captions in its JSON member are neither a text nor a list of texts")
        return Record(video_id, tuple(Caption(text.strip()) for text in texts if text.strip()))

    def _text(self, extension: str) -> str:
        try:
            return self.read(*self.members[extension]).decode("utf-8-sig").strip() if extension in self.members else ""
        except UnicodeDecodeError as error:
            raise BadSample(f"its .{extension} member is not UTF-8") from error


@dataclass(frozen=True)
class Summary:
    """The first line of a kept index: all that opening a set needs."""

    stat: Stat
    records: int
    digest: str
    left_out: int
    fault: str | None

    def entry(self, name: str) -> ShardEntry:
        return ShardEntry(name, self.records, self.records, self.stat.size, self.digest)


@dataclass(frozen=True)
class KeptIndex:
    """Beside the tar if that folder can be written to, and else in the user's cache."""

    store: Store
    name: str

    def summary(self, stat: Stat | None) -> Summary | None:
        """None unless there is an index of the tar as it is now. A piped tar has no `stat` to compare."""
        found = self._read(stat, whole=False)
        return found and found[0]

    def contents(self, summary: Summary) -> tuple[ShardIndex, list[Problem]]:
        if (found := self._read(summary.stat, whole=True)) is None:
            # The disk that it is on may have dropped. The tar gives the same index again, once that can be read.
            found = self._scan(summary.stat)
            if found[0] != summary:
                raise UserError(f"{self.store.locate(self.name)} has changed while in use; run the command again")
        return ShardIndex(found[1]["records"]), [Problem(*problem) for problem in found[1]["left_out"]]

    def make(self, stat: Stat | None) -> Summary:
        if stat is None:
            assert isinstance(self.store, PipeStore)
            stat = self.store.stage(self.name)
        summary, body = self._scan(stat)
        self._write(
            f"{json.dumps({'format': FORMAT, 'version': FORMAT_VERSION, **asdict(summary)})}\n{json.dumps(body)}\n"
        )
        return summary

    def _scan(self, stat: Stat) -> tuple[Summary, Any]:
        store, location = self.store, self.store.locate(self.name)
        found = scan(store.tar(self.name, "", stat).reader({}), stat.size, location)
        if found.fault and isinstance(store, PipeStore):  # More likely the transfer's fault than the tar's.
            store.tar(self.name, "", stat).path.unlink(missing_ok=True)
            raise UserError(f"what {location} prints {found.fault}; check the command")
        digest = cache.name_for(found.records)[:16]
        summary = Summary(stat, len(found.records), digest, len(found.left_out), found.fault)
        body = {"records": found.records, "left_out": [(problem.key, problem.reason) for problem in found.left_out]}
        return summary, body

    @property
    def _paths(self) -> list[Path]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vidlang" / "indexes"
        name = cache.name_for(self.store.identify(self.name), str(Path.cwd()) if self.store.is_piped else "")
        cached = Path(os.environ.get("VIDLANG_INDEX_CACHE") or home).expanduser() / f"{name}.jsonl"
        return (
            [cached] if self.store.is_remote else [Path(self.store.location, ".vidlang", f"{self.name}.jsonl"), cached]
        )

    def _read(self, stat: Stat | None, whole: bool) -> tuple[Summary, Any] | None:
        for path in self._paths:
            # One that is damaged, or from a later release, is simply made again.
            with suppress(OSError, UserError, ValueError, KeyError, TypeError), path.open("rb") as file:
                first = parse_versioned(file.readline(), str(path), FORMAT, FORMAT_VERSION)
                summary = Summary(Stat(*first["stat"]), *(first[k] for k in ("records", "digest", "left_out", "fault")))
                body = json.loads(file.readline()) if whole else None
                file.seek(-2, os.SEEK_END)
                if stat in (None, summary.stat) and file.read() == b"}\n":
                    return summary, body
        return None

    def _write(self, content: str) -> None:
        for path in self._paths:
            with suppress(OSError):
                if path.parent.name == ".vidlang" and not path.parents[1].stat().st_mode & 0o222:
                    continue  # Marked read-only, which would not stop root.
                path.parent.mkdir(parents=True, exist_ok=True)
                # A name of its own, as several hosts may be indexing the same tar.
                with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                    Path(scratch, "index").write_text(content)
                    Path(scratch, "index").replace(path)
                return
        raise UserError(f"cannot keep an index in {self._paths[-1].parent}; name another in VIDLANG_INDEX_CACHE")
