"""Tars from other programs, such as video2dataset: the index that is kept for each, and their records."""

from __future__ import annotations

import gzip
import io
import json
import os
import tempfile
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import unquote

import numpy as np

from datamodules.core.errors import BadSample, UserError
from datamodules.core.files import parse_versioned
from datamodules.core.lazy import lazy
from datamodules.core.record import Caption, Label, Record
from datamodules.core.skimming import Outline
from datamodules.io import cache, storage
from datamodules.io.storage import Stat
from datamodules.media import SOUND_EXTENSIONS, open_video, sound_seconds
from datamodules.media.arrays import read_rows
from datamodules.shards.external.grouping import ARRAY_MEMBER, MEDIA_EXTENSIONS, STREAM, TEXT_MEMBERS, Kind
from datamodules.shards.external.scanning import scan
from datamodules.shards.format.index import Members, ShardIndex
from datamodules.shards.format.manifest import ShardEntry
from datamodules.shards.format.writer import Problem, encode_features
from datamodules.shards.stored import FeatureRows, StoredRecord
from datamodules.shards.stores import PipeStore, Store

FORMAT, FORMAT_VERSION = "vidlang-tar-index", 2
"""An index of any other version is made again, as each may find other records in the same tar."""
ASSUMED_RATE = 1.0
"""A tar does not say how many rows of its arrays make a second."""
_MOST_UNPACKED_BYTES = 2**26
_CAPTION_FIELDS = ("caption", "captions", "text", "txt")
_OUR_FIELDS = {"video_id", "duration", "captions", "labels"}


class ForeignRecord(StoredRecord):
    @lazy
    def record(self) -> Record:
        described = self.described
        if ARRAY_MEMBER in self.members:
            if described.duration:
                raise BadSample(
                    "vidlang wrote its features, and only their manifest.json tells their extractor and rate"
                )
            return replace(described, duration=len(self.features(STREAM)) / ASSUMED_RATE)
        if described.duration:
            return described
        if not SOUND_EXTENSIONS.isdisjoint(self.members) and (seconds := sound_seconds(self.video_file())):
            return replace(described, duration=seconds)
        # The metadata may describe the upload that the video was cut from, so only the video can tell its length.
        with open_video(self.video_file()) as video:
            return replace(described, duration=video.info.duration)

    @lazy
    def outline(self) -> Outline:
        return self.record

    @lazy
    def checked_outline(self) -> Outline:
        return self.record

    @property
    def captions(self) -> tuple[Caption, ...]:
        return self.described.captions

    @property
    def media_extension(self) -> str | None:
        return next((extension for extension in self.members if extension in MEDIA_EXTENSIONS), None)

    def video_file(self) -> BinaryIO:
        if self.media_extension is None:
            raise BadSample("it has no video member")
        return cast(BinaryIO, storage.RangeFile(self.read, *self.members[self.media_extension]))

    def features(self, stream: str) -> FeatureRows:
        if f"{stream}.npy" not in self.members:
            raise BadSample(f"it has no {stream} features")
        content = self._as_stored
        return FeatureRows(lambda offset, size: content[offset : offset + size], 0, len(content))

    def array(self, name: str | None = None) -> np.ndarray:
        """Its features as fp16 rows. `name` chooses among those of an .npz member."""
        content = self._whole(ARRAY_MEMBER)
        return read_rows(lambda: np.load(io.BytesIO(content), allow_pickle=False), name)

    @lazy
    def _as_stored(self) -> bytes:
        return encode_features(self.array())

    @lazy
    def described(self) -> Record:
        """What its texts say, without opening its media. It has a duration only if vidlang wrote it."""
        video_id = unquote(self.key)
        classes: tuple[Label, ...] = ()
        if "cls" in self.members and (name := self._text("cls")):
            classes = (Label(name, index=int(name) if name.isdecimal() and len(name) < 10 else None),)
        for role in TEXT_MEMBERS:
            texts = []
            for member in sorted((one for one in self.members if one.partition(".")[0] == role), key=_by_number):
                if not role.endswith("json"):
                    texts.append(self._text(member))
                elif (fields := self._fields(member)).keys() >= _OUR_FIELDS:  # A prepared tar without its manifest.
                    return replace(Record.from_json(self._text(member).encode()), video_id=video_id)
                else:
                    texts += _captions_in(fields)
            if captions := tuple(Caption(text.strip()) for text in texts if text.strip()):
                return Record(video_id, captions, classes=classes)
        return Record(video_id, classes=classes)

    def _fields(self, member: str) -> dict[str, Any]:
        try:
            fields = json.loads(self._text(member) or "{}")
        except (ValueError, RecursionError) as error:
            raise BadSample(f"its JSON member is damaged ({error})") from error
        return {name.lower(): value for name, value in fields.items()} if isinstance(fields, dict) else {}

    def _text(self, member: str) -> str:
        content, extension = self._whole(member), member.split(".", 2)[-1]
        if extension.endswith(".gz"):
            try:
                content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MOST_UNPACKED_BYTES + 1)
            except (OSError, EOFError, zlib.error) as error:
                raise BadSample(f"its .{extension} member cannot be unpacked ({error})") from error
            if len(content) > _MOST_UNPACKED_BYTES:
                raise BadSample(f"its .{extension} member unpacks to over {_MOST_UNPACKED_BYTES:,} bytes")
        try:
            return content.decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise BadSample(f"its .{extension} member is not UTF-8") from error


def _by_number(member: str) -> int:
    return int(member.split(".")[1]) if "." in member else 0


def _captions_in(fields: dict[str, Any]) -> list[str]:
    found: Any = next((fields[name] for name in _CAPTION_FIELDS if fields.get(name)), [])
    texts = found if isinstance(found, list) else [found]
    if not all(isinstance(text, str) for text in texts):
        raise BadSample("the captions in its JSON member are neither a text nor a list of texts")
    return texts


@dataclass(frozen=True)
class Summary:
    """The first line of a kept index: all that opening a set needs."""

    stat: Stat
    records: int
    digest: str
    left_out: int
    fault: str | None
    kind: Kind

    def entry(self, name: str) -> ShardEntry:
        return ShardEntry(name, self.records, self.records, self.stat.size, self.digest)


def _digest(records: dict[str, Members]) -> str:
    """Of the members that the first release read too, so that its runs go on wherever the records are the same."""
    known = {*MEDIA_EXTENSIONS, ARRAY_MEMBER, "txt", "json"}
    spans = {key: {name: span for name, span in some.items() if name in known} for key, some in records.items()}
    return cache.name_for(spans)[:16]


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
        summary = Summary(
            stat, len(found.records), _digest(found.records), len(found.left_out), found.fault, found.kind
        )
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
            # One that is damaged, or from another release, is simply made again.
            with suppress(OSError, UserError, ValueError, KeyError, TypeError), path.open("rb") as file:
                first = parse_versioned(file.readline(), str(path), FORMAT, FORMAT_VERSION)
                if first["version"] != FORMAT_VERSION:
                    continue
                facts = (first[name] for name in ("records", "digest", "left_out", "fault", "kind"))
                summary = Summary(Stat(*first["stat"]), *facts)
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
