"""Cutting a record into clips by its captions' times."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.core.errors import BadSample
from datamodules.core.record import Caption, Item, Record, Span
from datamodules.core.skimming import Line, Outline

_TELLING_WORDS = 4
"""A line this long that lies inside a caption gives it away."""


class Clip(NamedTuple):
    start: float
    end: float
    text: str


def span_of(item: Item | Line, duration: float) -> Span:
    start, end = item.start, item.end
    if start is None or end is None:
        return 0.0, duration
    return start if start > 0 else 0.0, duration if duration < end else end  # `max` and `min` take much longer.


def clip_of(caption: Line, duration: float) -> Clip:
    return Clip(*span_of(caption, duration), caption.text)


def widen(captions: Sequence[Line], centre: int, min_seconds: float, duration: float) -> Clip:
    """The clip of one caption, which absorbs whichever neighbour adds less time until it lasts `min_seconds`.

    Only narration is merged: a caption absorbs neither an untimed caption nor another wording of its own span, and
    no neighbour across a pause of `min_seconds` or more.
    """
    return _Timeline(captions, duration).widen(centre, min_seconds)


class _Timeline(dict[int, tuple[Span | None, str]]):
    """The span and text of each caption that is asked for. An untimed one has no span, nor has any past either end."""

    def __init__(self, captions: Sequence[Line], duration: float) -> None:
        self._captions, self.count, self._duration = captions, len(captions), duration

    def __missing__(self, index: int) -> tuple[Span | None, str]:
        if not 0 <= index < self.count:
            return None, ""
        caption = self._captions[index]
        found = self[index] = None if caption.start is None else span_of(caption, self._duration), caption.text
        return found

    def widen(self, centre: int, min_seconds: float) -> Clip:
        span, text = self[centre]
        if span is None:
            return Clip(0.0, self._duration, text)
        (start, end), taken, before, after = span, {span}, centre - 1, centre + 1
        while end - start < min_seconds:
            best = None
            for index in (before, after):
                span, words = self[index]
                if span and span[0] - end < min_seconds and start - span[1] < min_seconds:
                    first, last = span[0] if span[0] < start else start, span[1] if span[1] > end else end
                    if best is None or last - first < best[1] - best[0]:
                        best = first, last, index, span, words
            if best is None:
                break
            first, last, index, span, words = best
            if span not in taken:
                taken.add(span)
                start, end, text = first, last, f"{words} {text}" if index == before else f"{text} {words}"
            before, after = (before - 1, after) if index == before else (before, after + 1)
        return Clip(start, end, text)


def draw_bag(record: Outline, size: int, min_seconds: float, rng: np.random.Generator) -> list[Clip]:
    """`size` clips of one video: neighbours in time if its captions are timed, else any of its captions.

    A video with fewer captions than that repeats some.
    """
    timeline = _Timeline(record.captions, record.duration)
    if not (count := timeline.count):
        raise BadSample("it has no captions")
    chosen: Iterable[int]
    if timeline[0][0] is None:
        chosen = np.resize(rng.permutation(count), size).tolist()
    elif count >= size:
        chosen = range(first := int(rng.integers(count - size + 1)), first + size)
    else:
        chosen = sorted(np.resize(rng.permutation(count), size).tolist())
    return [timeline.widen(index, min_seconds) for index in chosen]


def draw_silent_clip(record: Outline, seconds: float, rng: np.random.Generator) -> Clip:
    """A span without words, anywhere in the video."""
    start = rng.uniform(0, max(0.0, record.duration - seconds))
    return Clip(start, min(record.duration, start + seconds), "")


def distinct_clips(record: Outline) -> dict[tuple[float, float], list[str]]:
    """Each span of the record with all the captions that describe it."""
    spans: dict[tuple[float, float], list[str]] = {}
    for caption in record.captions:
        spans.setdefault(span_of(caption, record.duration), []).append(caption.text)
    return spans


def without_captions(lines: Iterable[Caption], record: Record) -> list[Caption]:
    """The lines that neither are, hold nor quote a caption of the record, whatever their case and punctuation."""
    captions = {_spaced_words(caption.text) for caption in record.captions} - {" "}

    def gives_away(line: str) -> bool:
        is_telling = line.count(" ") > _TELLING_WORDS
        return any(caption in line or (is_telling and line in caption) for caption in captions)

    return [line for line in lines if not gives_away(_spaced_words(line.text))]


def _spaced_words(text: str) -> str:
    """With a space at each end. A Chinese or Japanese character counts as a word."""
    return " ".join(["", *re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text.casefold()), ""])
