"""Parsing a record's JSON with msgspec, which is several times quicker than the standard library.

It only ever saves time: whatever msgspec refuses goes to the standard library, as does everything on a host without it.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

_REFUSALS = (ValueError, RecursionError)


class Line(Protocol):
    """The words and times of a Caption."""

    @property
    def text(self) -> str: ...
    @property
    def start(self) -> float | None: ...
    @property
    def end(self) -> float | None: ...


class Outline(Protocol):
    """What choosing clips needs of a Record."""

    @property
    def captions(self) -> Sequence[Line]: ...
    @property
    def duration(self) -> float: ...


class _Decoders(NamedTuple):
    anything: Callable[[bytes], Any]
    caption: Callable[[bytes], Line]
    narration: Callable[[bytes], Outline]
    unparsed: Callable[[bytes], Any]


def _decoders() -> _Decoders | None:
    try:
        import msgspec
    except ImportError:
        return None

    class StoredCaption(msgspec.Struct, gc=False, forbid_unknown_fields=True):
        text: str
        start: int | float | None = None
        end: int | float | None = None
        kind: str | None = None
        id: str | None = None

    class Narration(msgspec.Struct, gc=False, forbid_unknown_fields=True):
        video_id: str
        duration: int | float
        captions: list[StoredCaption]
        labels: Any

    class Unparsed(msgspec.Struct, gc=False):
        duration: int | float
        captions: list[msgspec.Raw]

    kinds: list[Any] = [Any, StoredCaption, Narration, Unparsed]
    return _Decoders(*(msgspec.json.Decoder(kind).decode for kind in kinds))


_DECODERS = _decoders()


def parse_json(stored: bytes) -> Any:
    if _DECODERS:
        try:
            return _DECODERS.anything(stored)
        except _REFUSALS:  # Such as NaN, or half of a surrogate pair.
            pass
    return json.loads(stored)


def parse_narration(stored: bytes) -> Outline | None:
    """None unless the whole record is sound and has no items but captions, as those for pre-training do."""
    try:
        return _DECODERS.narration(stored) if _DECODERS else None
    except _REFUSALS:
        return None


def skim(stored: bytes, slowly: Callable[[bytes], Outline]) -> Outline:
    """An outline that parses a caption only when asked for it. `slowly` makes one where msgspec cannot."""
    if _DECODERS and stored.isascii():  # It does not check the encoding of what it passes over.
        try:
            return _UnparsedCaptions(stored, _DECODERS, slowly)
        except _REFUSALS:
            pass
    return slowly(stored)


class _UnparsedCaptions(Sequence[Line]):
    def __init__(self, stored: bytes, decoders: _Decoders, slowly: Callable[[bytes], Outline]) -> None:
        found = decoders.unparsed(stored)
        self.duration, self._rows, self._parse = found.duration, found.captions, decoders.caption
        self._stored, self._slowly = stored, slowly
        self._slow: Outline | None = None

    @property
    def captions(self) -> Sequence[Line]:
        return self

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: Any) -> Any:
        try:
            return self._parse(self._rows[number])
        except _REFUSALS:
            if self._slow is None:
                self._slow = self._slowly(self._stored)
            return self._slow.captions[number]
