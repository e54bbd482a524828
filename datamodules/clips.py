"""Cutting a record into clips by its captions' times."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.errors import BadSample
from datamodules.record import Caption, Item, Record, Skimmed, Span

_TELLING_WORDS = 4
"""A line this long that lies inside a caption gives it away."""


class Clip(NamedTuple):
    start: float
    end: float
    text: str


def span_of(item: Item, duration: float) -> Span:
    if item.start is None or item.end is None:
        return 0.0, duration
    return max(0.0, item.start), min(item.end, duration)


def clip_of(caption: Caption, duration: float) -> Clip:
    return Clip(*span_of(caption, duration), caption.text)


def widen(captions: Sequence[Caption], centre: int, min_seconds: float, duration: float) -> Clip:
    """The clip of one caption, which absorbs whichever neighbour adds less time until it lasts `min_seconds`.

    Only narration is merged: a caption absorbs neither an untimed caption nor another wording of its own span, and
    no neighbour across a pause of `min_seconds` or more.
    """
    start, end, text = clip_of(own := captions[centre], duration)
    taken = {(start, end)}
    before, after, count = centre - 1, centre + 1, len(captions)
    while end - start < min_seconds and own.start is not None:
        options = []
        for index in (before, after):
            if 0 <= index < count and (caption := captions[index]).start is not None:
                other = clip_of(caption, duration)
                if max(other.start - end, start - other.end) < min_seconds:
                    options.append((max(end, other.end) - min(start, other.start), index, other))
        if not options:
            break
        _, index, other = min(options)
        if (other.start, other.end) not in taken:
            taken.add((other.start, other.end))
            text = f"{other.text} {text}" if index == before else f"{text} {other.text}"
            start, end = min(start, other.start), max(end, other.end)
        before, after = (before - 1, after) if index == before else (before, after + 1)
    return Clip(start, end, text)


def draw_bag(record: Record | Skimmed, size: int, min_seconds: float, rng: np.random.Generator) -> list[Clip]:
    """`size` clips of one video: neighbours in time if its captions are timed, else any of its captions.

    A video with fewer captions than that repeats some.
    """
    captions = record.captions
    if not captions:
        raise BadSample("it has no captions")
    if captions[0].start is None:
        chosen = np.resize(rng.permutation(len(captions)), size)
    elif len(captions) >= size:
        chosen = rng.integers(len(captions) - size + 1) + np.arange(size)
    else:
        chosen = np.sort(np.resize(rng.permutation(len(captions)), size))
    return [widen(captions, int(index), min_seconds, record.duration) for index in chosen]


def draw_silent_clip(record: Record, seconds: float, rng: np.random.Generator) -> Clip:
    """A span without words, anywhere in the video."""
    start = rng.uniform(0, max(0.0, record.duration - seconds))
    return Clip(start, min(record.duration, start + seconds), "")


def distinct_clips(record: Record) -> dict[tuple[float, float], list[str]]:
    """Each span of the record with all the captions that describe it."""
    spans: dict[tuple[float, float], list[str]] = {}
    for caption in record.captions:
        start, end, text = clip_of(caption, record.duration)
        spans.setdefault((start, end), []).append(text)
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
