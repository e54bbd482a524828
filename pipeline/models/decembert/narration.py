"""A window of consecutive ASR captions, and another of the same video that does not belong with its frames."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from datamodules.batches.clips import Clip, clip_of
from datamodules.core.errors import BadSample
from datamodules.core.record import Record
from pipeline.models.decembert.config import CutFrom, DeCEMBERTData

_SHORTEST_REPEAT = 2
"""One word that ends a caption and starts the next is more often chance than a rolling subtitle."""


@dataclass(frozen=True)
class Window:
    captions: list[Clip]
    centre: int
    elsewhere: list[Clip] | None
    """Another window of the video, if it has room for one."""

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

    def draw_size() -> int:
        return min(len(spans), int(rng.integers(data.min_window, data.max_window + 1)))

    def captions(first: int, size: int) -> list[Clip]:
        return [wordings[span][rng.integers(len(wordings[span]))] for span in spans[first : first + size]]

    size = draw_size()
    first = rng.choice(np.arange(len(spans) - size + 1))
    other_size, least_distance = (draw_size(), 1) if data.same_video_overlap else (size, size)
    firsts = np.arange(len(spans) - other_size + 1)
    apart = firsts[np.abs(firsts - first) >= least_distance]
    centre = rng.integers(1, size - 1) if size > 2 else rng.integers(size)
    return Window(captions(first, size), int(centre), captions(rng.choice(apart), other_size) if len(apart) else None)


def without_repeats(texts: list[str], cut_from: CutFrom = "later") -> list[str]:
    """The texts, with words that end one and begin the next said only once. A repeat would give masked words away."""
    words, folded = [text.split() for text in texts], [text.casefold().split() for text in texts]
    repeats = [_repeat_length(*neighbours) for neighbours in pairwise(folded)]
    if cut_from == "earlier":  # The authors' form, which cuts a single word too.
        return [" ".join(own[: len(own) - cut]) for own, cut in zip(words, [*repeats, 0], strict=False)]
    cuts = [0, *(length if length >= _SHORTEST_REPEAT else 0 for length in repeats)]
    return [" ".join(own[cut:]) for own, cut in zip(words, cuts, strict=False)]


def _repeat_length(earlier: list[str], later: list[str]) -> int:
    lengths = range(min(len(earlier), len(later)), 0, -1)
    return next((length for length in lengths if earlier[-length:] == later[:length]), 0)
