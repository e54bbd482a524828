"""The record: one stored video with its captions, subtitles, questions and labels.

Times are seconds from the start of the stored video. An item without `start` and `end` is about the whole video.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from datamodules.core.errors import BadSample
from datamodules.core.skimming import parse_json

Span = tuple[float, float]

_DAMAGE = (ValueError, KeyError, TypeError, AttributeError)
_CUT_SLACK_SECONDS = 2.0
"""Downloaders cut at key frames, so a 10 s clip may last 11 s."""


@dataclass(frozen=True, slots=True)
class Caption:
    """A sentence about the span from `start` to `end` in seconds or, without them, about the whole video."""

    text: str
    start: float | None = None
    end: float | None = None
    kind: str | None = None
    """Which of the dataset's sorts of text it is, such as `title`."""
    id: str | None = None
    """The dataset's own id, where submissions to its benchmark need one."""
    votes: tuple[Span, ...] = ()
    """Each annotator's span, where several timed the sentence."""


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    """Empty where the task is only to pick the option that describes the video."""
    form: Literal["open", "choice", "statement"] = "open"
    options: tuple[str, ...] = ()
    answer: str | int | bool | None = None
    """By form: the text, an index into `options`, or whether the statement is true. None if it is withheld."""
    start: float | None = None
    end: float | None = None
    kind: str | None = None
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Label:
    """A class of the video, of a span or, with a box, of one person at the instant `start`, which equals `end`."""

    name: str
    kind: str = "label"
    """The set of classes that it belongs to, such as `action`, `step` or `category`. A task reads one kind."""
    index: int | None = None
    """Its number in the dataset's class list, from 0. None without such a list."""
    start: float | None = None
    end: float | None = None
    box: tuple[float, ...] | None = None
    """Left, top, right and bottom, as fractions of the frame."""
    person: int | None = None
    """The same for boxes that follow one person."""


@dataclass(frozen=True, slots=True)
class Score:
    """A number to predict, such as a sentiment."""

    value: float
    kind: str = "score"
    start: float | None = None
    end: float | None = None


@dataclass(frozen=True, slots=True)
class Segment:
    """A span that the dataset marks but gives no text, such as a test clip whose captions are withheld."""

    start: float | None = None
    end: float | None = None
    id: str | None = None


Item = Caption | Question | Label | Score | Segment

ITEM_FIELDS: dict[str, tuple[type[Item], str]] = {
    "captions": (Caption, "caption"),
    "subtitles": (Caption, "subtitle"),
    "questions": (Question, "question"),
    "classes": (Label, "label"),
    "scores": (Score, "score"),
    "segments": (Segment, "segment"),
}
"""The record's fields that hold items, with each one's type and its name in messages."""

_DEFAULTS = {kind: {each.name: each.default for each in fields(kind)} for kind, _ in ITEM_FIELDS.values()}


@dataclass(frozen=True, slots=True)
class Record:
    """What a shard stores as `key.json`. `prepare` measures `duration`, in seconds, from the video."""

    video_id: str
    captions: tuple[Caption, ...] = ()
    """The text that a model is trained to match or write: descriptions, queries or narration."""
    labels: dict[str, Any] = field(default_factory=dict)
    """Free-form facts. Tasks read `classes` and `scores`."""
    duration: float = 0.0
    subtitles: tuple[Caption, ...] = ()
    """Speech that a model may read beside the frames. Never a query or a reference caption."""
    questions: tuple[Question, ...] = ()
    classes: tuple[Label, ...] = ()
    scores: tuple[Score, ...] = ()
    segments: tuple[Segment, ...] = ()
    steps: tuple[str, ...] = ()
    """The steps of the video's task in their proper order, shown or not. A `step` label's index points here."""
    excerpt: Span | None = None
    """Set while the file could be this part of an upload or the whole upload, which `fitted_to` settles.

    Until then, times count from the excerpt's start.
    """

    @property
    def is_annotated(self) -> bool:
        return bool(self.labels) or any(getattr(self, name) for name in ITEM_FIELDS)

    def fitted_to(self, duration: float) -> tuple[Record, list[str]]:
        """The record of a file that lasts this long, and one reason for each item that had to be left out."""
        place: Span | None = None
        doubt = None
        if self.excerpt and duration > self.excerpt[1] - self.excerpt[0] + _CUT_SLACK_SECONDS:
            place = self.excerpt
            if duration < place[1] - _CUT_SLACK_SECONDS:
                doubt = (
                    f"belongs to {place[0]:g} to {place[1]:g} s of an upload, and a file of {duration:g} s "
                    "is neither that excerpt nor the whole upload"
                )
        reasons = []
        kept: dict[str, Any] = {}
        for name, (_, noun) in ITEM_FIELDS.items():
            items = []
            for item in getattr(self, name):
                if place:
                    item = _placed(item, place)
                if doubt:
                    reasons.append(f"a {noun} {doubt}")
                elif item.start is not None and item.start >= duration:
                    reasons.append(f"a {noun} starts at {item.start:g} s and the video ends at {duration:g} s")
                else:
                    items.append(item)
            kept[name] = tuple(items)
        return replace(self, duration=round(duration, 4), excerpt=None, **kept), reasons

    def to_json(self) -> bytes:
        stored = {"video_id": self.video_id, "duration": self.duration, "captions": [], "labels": self.labels}
        stored |= {
            name: [_set_fields(item) for item in items] for name in ITEM_FIELDS if (items := getattr(self, name))
        }
        stored |= {name: value for name in ("steps", "excerpt") if (value := getattr(self, name))}
        return json.dumps(stored).encode()

    @classmethod
    def from_json(cls, stored: bytes) -> Record:
        return Skimmed(stored).whole()


class Skimmed(Sequence[Caption]):
    """A stored record's duration and its captions, each built when asked for: it has a hundred, and a bag takes few."""

    def __init__(self, stored: bytes) -> None:
        try:
            self._found = parse_json(stored)
            self._rows, self.duration = list(self._found["captions"]), self._found["duration"]
        except _DAMAGE as error:
            raise _damaged(error) from error

    @property
    def captions(self) -> Sequence[Caption]:
        return self

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: Any) -> Any:
        if not isinstance(row := self._rows[number], Caption):
            try:
                row = self._rows[number] = _restored(Caption, row)
            except _DAMAGE as error:
                raise _damaged(error) from error
        return row

    def whole(self) -> Record:
        found = self._found
        try:
            rest = {name: _frozen(found[name]) for name in ("steps", "excerpt") if name in found}
            for name, (kind, _) in ITEM_FIELDS.items():
                if name in found or name == "captions":
                    rest[name] = tuple([_restored(kind, row) for row in found[name]])
            return Record(found["video_id"], labels=found["labels"], duration=found["duration"], **rest)
        except _DAMAGE as error:
            raise _damaged(error) from error


@dataclass(frozen=True, slots=True)
class Source:
    """A record as an annotation reader found it, before it is stored."""

    record: Record
    path: Path
    """Where the video is, or where it was expected if it is missing."""
    dropped: tuple[str, ...] = ()
    """One reason for each item that the reader had to leave out."""


def _damaged(error: Exception) -> BadSample:
    return BadSample(f"its JSON member is damaged ({error!r})")


def _placed(item: Item, excerpt: Span) -> Item:
    """The item of an excerpt, on the clock of the whole upload."""
    if item.start is None or item.end is None:
        return replace(item, start=excerpt[0], end=excerpt[1])
    return replace(item, start=item.start + excerpt[0], end=item.end + excerpt[0])


def _set_fields(item: Item) -> dict[str, Any]:
    return {name: value for name, default in _DEFAULTS[type(item)].items() if (value := getattr(item, name)) != default}


def _restored(kind: type[Item], row: dict[str, Any]) -> Item:
    if kind is Caption and len(row) == 3 and "start" in row and "end" in row:  # Narration: a hundred to a record.
        return Caption(row["text"], row["start"], row["end"])
    return kind(**{name: _frozen(value) for name, value in row.items() if name in _DEFAULTS[kind]})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
