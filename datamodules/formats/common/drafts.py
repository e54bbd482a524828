"""Gathering what the annotations say about each video, and the reasons for what is left out."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from datamodules.core.errors import UserError
from datamodules.core.record import ITEM_FIELDS, Caption, Item, Label, Question, Record, Score, Segment, Source, Span
from datamodules.formats.common.videos import VideoFolder

NO_QUESTION = object()

_FIELD_OF = {kind: name for name, (kind, _) in ITEM_FIELDS.items() if name != "subtitles"}
_UNTIMED = (None, None)


class Draft:
    """One video's record in the making. Each method keeps an item or notes why not; `where` opens the reason.

    An item without a span is about the whole video.
    """

    __slots__ = ("_dropped", "_items", "_subtitles")

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._subtitles: list[Caption] = []
        self._dropped: list[str] = []

    @property
    def has_items(self) -> bool:
        return bool(self._items)

    def drop(self, where: str, reason: str) -> None:
        self._dropped.append(f"{where}: {reason}")

    def caption(self, where: str, text: object, span: Span | None = None, **rest: Any) -> None:
        if (words := self._text(where, "caption", text)) and self._fits(where, "caption", span):
            self._items.append(Caption(words, *(span or _UNTIMED), **rest))

    def subtitle(self, where: str, text: object, span: Span | None = None) -> None:
        if (words := self._text(where, "subtitle", text)) and self._fits(where, "subtitle", span):
            self._subtitles.append(Caption(words, *(span or _UNTIMED)))

    def open_question(self, where: str, text: object, answer: object, span: Span | None = None, **rest: Any) -> None:
        if answer is None or (answer := self._text(where, "answer", answer)):
            self._ask(where, text, "open", span, answer=answer, **rest)

    def statement(self, where: str, text: object, truth: bool | None, span: Span | None = None, **rest: Any) -> None:
        self._ask(where, text, "statement", span, answer=truth, **rest)

    def choice(
        self,
        where: str,
        text: object,
        options: Sequence[object],
        answer: int | None,
        span: Span | None = None,
        **rest: Any,
    ) -> None:
        """`text` is `NO_QUESTION` if the options stand alone. A blank option stays, to keep the answer's place."""
        texts = tuple(map(as_text, options))
        if len(texts) < 2 or None in texts:
            raise UserError(f"{where}: the options are {reprlib.repr(options)}; give two texts or more")
        if answer is not None and not 0 <= answer < len(texts):
            raise UserError(f"{where}: the answer is {answer}; count the {len(texts)} options from 0")
        self._ask(where, text, "choice", span, options=texts, answer=answer, **rest)

    def label(self, where: str, label: Label, span: Span | None = None) -> None:
        if self._text(where, "label", label.name) and self._fits(where, "label", span):
            self._items.append(replace(label, start=span[0], end=span[1]) if span else label)

    def score(self, where: str, value: float, kind: str, span: Span | None = None) -> None:
        if self._fits(where, "score", span):
            self._items.append(Score(value, kind, *(span or _UNTIMED)))

    def segment(self, where: str, span: Span | None = None, id: str | None = None) -> None:
        if self._fits(where, "segment", span):
            start, end = span or _UNTIMED
            self._items.append(Segment(start, end, id))

    def to_source(self, video_id: str, path: Path, **rest: Any) -> Source:
        """Untimed items come first, in the order added, and then timed ones by start."""
        fields: defaultdict[str, list[Any]] = defaultdict(list)
        dropped = list(self._dropped)
        seen: set[object] = set()
        for item in sorted(self._items, key=_start):
            name = _FIELD_OF[type(item)]
            if (identity := _identity(item)) is None or identity not in seen:
                fields[name].append(item)
                seen.add(identity)
            elif isinstance(item, Caption | Question | Segment) and item.id:
                dropped.append(f"a {ITEM_FIELDS[name][1]} repeats the id {item.id!r}")
        references = {caption.text.casefold() for caption in fields["captions"]} if self._subtitles else set()
        for subtitle in sorted(self._subtitles, key=_start):
            if subtitle.text.casefold() in references:
                dropped.append(f"the subtitle {subtitle.text!r} is also a caption, which it would give away")
            else:
                fields["subtitles"].append(subtitle)
        rest |= {name: tuple(items) for name, items in fields.items()}
        return Source(Record(video_id, **rest), path, tuple(dropped))

    def _ask(
        self, where: str, text: object, form: Literal["open", "choice", "statement"], span: Span | None, **rest: Any
    ) -> None:
        words = "" if text is NO_QUESTION else self._text(where, "question", text)
        if words is not None and self._fits(where, "question", span):
            start, end = span or _UNTIMED
            self._items.append(Question(words, form, start=start, end=end, **rest))

    def _text(self, where: str, noun: str, value: object) -> str | None:
        if text := as_text(value):
            return text
        self.drop(where, f"the {noun} is " + ("empty" if text == "" else f"{reprlib.repr(value)}, not text"))
        return None

    def _fits(self, where: str, noun: str, span: Span | None) -> bool:
        if span is None or 0 <= span[0] < span[1]:
            return True
        if span[1] < span[0]:
            problem = f"ends at {span[1]} s, before its start at {span[0]} s"
        elif span[1] == span[0]:
            problem = f"has zero length at {span[0]} s"
        else:
            problem = f"starts at {span[0]} s, before the video does"
        self.drop(where, f"the {noun} {problem}")
        return False


class Drafts(dict[str, Draft]):
    """Drafts by video id, in the order of first mention. Asking for an id starts its draft."""

    def __missing__(self, video_id: str) -> Draft:
        return self.setdefault(video_id, Draft())

    def only(self, video_ids: Iterable[str] | None) -> "Drafts":
        """A listed video without annotations gets an empty draft, so that `prepare` names it."""
        return self if video_ids is None else Drafts({video_id: self[video_id] for video_id in video_ids})

    def sources(self, folder: VideoFolder, aliases: Callable[[str], Iterable[str]] = lambda _: ()) -> Iterator[Source]:
        """`aliases` gives the other names that a video's file may have."""
        for video_id, draft in self.items():
            yield draft.to_source(video_id, folder.find(video_id, *aliases(video_id)))


def as_text(value: object) -> str | None:
    """Data tools turn a blank into NaN, and a caption such as "350" into a number. None for what is not text."""
    if isinstance(value, str):
        return value.strip().replace("\N{NO-BREAK SPACE}", " ")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value) if type(value) in (int, float) else None


def _start(item: Item) -> float:
    return -1.0 if item.start is None else item.start


def _identity(item: Item) -> object:
    """What two mentions of one item share. None where a repeat means something, as with annotators who agree."""
    if isinstance(item, Label | Segment) and not getattr(item, "id", None):
        return item
    return (type(item), item.id) if isinstance(item, Caption | Question | Segment) and item.id else None
