"""A window of consecutive ASR captions, and another of the same video that does not belong with its frames."""

from dataclasses import dataclass

import numpy as np

from datamodules.batches.clips import Clip, clip_of
from datamodules.core.errors import BadSample
from datamodules.core.record import Record
from pipeline.models.decembert.config import DeCEMBERTData

_SHORTEST_REPEAT = 2
"""One word that ends a caption and starts the next is more often chance than a rolling subtitle."""


@dataclass(frozen=True)
class Window:
    captions: list[Clip]
    centre: int
    elsewhere: list[Clip] | None
    """As many captions from another part of the video, if it has room for them."""

    @property
    def span(self) -> tuple[float, float]:
        return self.captions[0].start, max(caption.end for caption in self.captions)


def draw_window(record: Record, data: DeCEMBERTData, rng: np.random.Generator) -> Window:
    """Captions of one span are wordings of the same thing, and only one is sampled. So untimed ones stand alone."""
    wordings: dict[tuple[float, float], list[Clip]] = {}
    for caption in [caption for caption in record.captions if caption.start is not None] or record.captions:
        clip = clip_of(caption, record.duration)
        wordings.setdefault((clip.start, clip.end), []).append(clip)
    if not wordings:
        raise BadSample("it has no captions")
    spans = sorted(wordings)
    size = min(len(spans), int(rng.integers(data.min_window, data.max_window + 1)))

    def starting_at(first: int) -> list[Clip]:
        return [wordings[span][rng.integers(len(wordings[span]))] for span in spans[first : first + size]]

    firsts = np.arange(len(spans) - size + 1)
    first = rng.choice(firsts)
    apart = firsts[np.abs(firsts - first) >= size]
    centre = rng.integers(1, size - 1) if size > 2 else rng.integers(size)
    return Window(starting_at(first), int(centre), starting_at(rng.choice(apart)) if len(apart) else None)


def without_repeats(texts: list[str]) -> list[str]:
    """Each text without the opening words that end the one before it, which would give masked words away."""
    kept, previous = [], list[str]()
    for text in texts:
        words, folded = text.split(), text.casefold().split()
        sizes = range(min(len(previous), len(words)), _SHORTEST_REPEAT - 1, -1)
        kept.append(" ".join(words[next((size for size in sizes if previous[-size:] == folded[:size]), 0) :]))
        previous = folded
    return kept
