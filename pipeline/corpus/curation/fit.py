"""Measuring how well texts fit clips: captions where they stand and nearby, queries, and other videos' captions."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from datamodules.batches.clips import span_of
from datamodules.core.errors import BadSample
from datamodules.core.limits import require_duration
from datamodules.core.record import Caption, Record, Span
from datamodules.evaluation_data import read_records
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.workers.heartbeat import waiting_for_storage
from datamodules.workers.parallel import Lost, ordered_map
from pipeline.corpus.curation.measurements import Arrays
from pipeline.corpus.curation.scorers import Scorer

NO_CAPTIONS = {name: np.empty(0, np.float32) for name in ("score", "best_score", "best_shift")}
NO_RELEVANCE = {"relevance": np.empty(0, np.float32)}

_STORED_SPANS, _DECODED_SPANS = 256, 16
_QUERY_SECONDS = 10.0
_SAMPLED_CAPTIONS, _MISMATCHES = 256, 8

Place = tuple[int, int]
"""A shard's number, and a record's within it."""


class Asked(NamedTuple):
    """Pairs of a text and a span of one video, and what to make of their scores."""

    pairs: list[tuple[str, Span]]
    conclude: Callable[[np.ndarray], Arrays]


@dataclass
class _Piece:
    """Some of a video's spans, with the numbers of the pairs that use them."""

    place: Place
    key: str
    spans: list[Span]
    pairs: list[int] = field(default_factory=list)
    clips: Sequence[Any] = ()
    fault: str | None = None


@dataclass(frozen=True)
class Judge:
    source: ShardSet
    seen: ShardSet
    """What the scorer reads. Its shards have the source's names, and may lack a video that could not be decoded."""
    scorer: Scorer
    workers: int
    deadline: float

    def captions(self, max_shift: int, shards: list[int]) -> Generator[Arrays | Problem, None, None]:
        return self._answers(self._places(shards), lambda _, record: _about_captions(record, max_shift))

    def relevance(self, queries: Sequence[str], shards: list[int]) -> Generator[Arrays | Problem, None, None]:
        return self._answers(self._places(shards), lambda _, record: _about_queries(record, queries))

    def mismatched(self) -> np.ndarray:
        """The scores of some clips with other videos' captions. They show what a score means on this set."""
        numbers, rng = self.source.spread(_SAMPLED_CAPTIONS), np.random.default_rng(0)
        drawn: list[tuple[Place, str, Span]] = []
        for found in read_records(self.source, lambda number, stored: [(number, stored.record)], numbers):
            if isinstance(found, Problem):
                continue
            number, record = found
            for index in rng.permutation(len(record.captions))[: _SAMPLED_CAPTIONS // len(numbers)]:
                caption = record.captions[index]
                drawn.append((self.source.place_of(number), caption.text, span_of(caption, record.duration)))
        drawn = [drawn[index] for index in rng.permutation(len(drawn))]
        pairs: dict[Place, list[tuple[str, Span]]] = {}
        for index, (place, _, span) in enumerate(drawn):
            others = [text for owner, text, _ in drawn[index:] + drawn[:index] if owner != place]
            pairs.setdefault(place, []).extend((text, span) for text in others[:_MISMATCHES])
        answers = self._answers(pairs, lambda place, _: Asked(pairs[place], lambda s: {"score": s}), by_shard=False)
        return np.concatenate([np.empty(0, np.float32), *(a["score"] for a in answers if not isinstance(a, Problem))])

    def _places(self, shards: list[int]) -> Iterator[Place]:
        return ((shard, number) for shard in shards for number in range(self.source.counts[shard]))

    def _answers(
        self, places: Iterable[Place], ask: Callable[[Place, Record], Asked], by_shard: bool = True
    ) -> Generator[Arrays | Problem, None, None]:
        asked: dict[Place, Asked] = {}
        failed: set[Place] = set()
        wanted = (piece for place in places for piece in self._pieces(place, ask, asked) if place not in failed)
        read = partial(_read, self.seen, self.scorer)

        def pieces(results: Iterable[_Piece | Lost[_Piece]]) -> Iterator[_Piece]:
            for result in results:
                if isinstance(result, Lost):
                    result.item.fault = result.reason
                    failed.add(result.item.place)  # Each of its other pieces might take as long to fail.
                yield result.item if isinstance(result, Lost) else result

        with closing(ordered_map(read, wanted, self.workers if self.scorer.decodes else 0, self.deadline)) as results:
            # A batch never spans shards: its size moves the last bits of a score, which must not depend on the rank.
            for _, some in groupby(pieces(results), lambda piece: by_shard and piece.place[0]):
                for place, scored in groupby(self._scored(some, asked), lambda both: both[0].place):
                    parts = list(scored)
                    yield _concluded(asked.pop(place, None), parts)

    @property
    def _most_spans(self) -> int:
        return _DECODED_SPANS if self.scorer.decodes else _STORED_SPANS

    def _pieces(self, place: Place, ask: Callable[[Place, Record], Asked], asked: dict[Place, Asked]) -> list[_Piece]:
        stored = self.source.read(*place)
        try:
            require_duration(stored.record.duration)
        except BadSample as error:
            return [_Piece(place, stored.key, [], fault=str(error))]
        question = asked[place] = ask(place, stored.record)
        spans, most = sorted({span for _, span in question.pairs}), self._most_spans
        pieces = [
            _Piece(place, stored.key, spans[first : first + most]) for first in range(0, max(1, len(spans)), most)
        ]
        owner = {span: piece for piece in pieces for span in piece.spans}
        for number, (_, span) in enumerate(question.pairs):
            owner[span].pairs.append(number)
        return pieces

    def _scored(self, pieces: Iterable[_Piece], asked: dict[Place, Asked]) -> Iterator[tuple[_Piece, np.ndarray]]:
        """Short videos share a batch."""
        waiting: list[tuple[_Piece, int]] = []
        texts: dict[str, int] = {}
        clips: list[Any] = []
        members: list[tuple[int, int]] = []
        for piece in chain(pieces, [None]):
            if piece is not None:
                waiting.append((piece, len(members)))
                if not piece.fault:
                    clip_of = {span: len(clips) + number for number, span in enumerate(piece.spans)}
                    listed = (asked[piece.place].pairs[number] for number in piece.pairs)
                    members += [(texts.setdefault(text, len(texts)), clip_of[span]) for text, span in listed]
                    clips += piece.clips
                piece.clips = ()
                if max(len(clips), len(waiting)) < self._most_spans:
                    continue
            text_of, clips_of = np.array(members, np.int64).reshape(-1, 2).T
            scores = self.scorer.score(list(texts), clips, (text_of, clips_of)) if members else np.empty(0)
            yield from ((done, scores[first : first + len(done.pairs)]) for done, first in waiting)
            waiting, texts, clips, members = [], {}, [], []


def _read(seen: ShardSet, scorer: Scorer, piece: _Piece) -> _Piece:
    if piece.spans:
        try:
            with waiting_for_storage():
                folder, entry = seen.shards[piece.place[0]]
                stored = folder.read(entry.name, piece.key)
            piece.clips = scorer.read(stored, piece.spans)
        except BadSample as error:
            piece.fault = str(error)
    return piece


def _concluded(asked: Asked | None, parts: list[tuple[_Piece, np.ndarray]]) -> Arrays | Problem:
    key = parts[0][0].key
    if faults := [piece.fault for piece, _ in parts if piece.fault]:
        return Problem(key, faults[0])
    assert asked is not None
    scores = np.empty(len(asked.pairs), np.float32)
    for piece, some in parts:
        scores[piece.pairs] = some
    return asked.conclude(scores) if np.isfinite(scores).all() else Problem(key, "its scores are not finite")


def _about_captions(record: Record, max_shift: int) -> Asked:
    shifts = [shifts_for(caption, record.duration, max_shift) for caption in record.captions]
    pairs = [
        (caption.text, (start + shift, end + shift))
        for caption, some in zip(record.captions, shifts, strict=True)
        for start, end in [span_of(caption, record.duration)]
        for shift in some
    ]

    def conclude(scores: np.ndarray) -> Arrays:
        if len(scores) == len(shifts):
            return {"score": scores, "best_score": scores, "best_shift": np.zeros_like(scores)}
        each = np.split(scores, np.cumsum([len(some) for some in shifts])[:-1])
        return {
            "score": np.array([own[0] for own in each]),
            "best_score": np.array([own.max() for own in each]),
            "best_shift": np.array([some[own.argmax()] for own, some in zip(each, shifts, strict=True)]),
        }

    return Asked(pairs, conclude)


def shifts_for(caption: Caption, duration: float, max_shift: int) -> list[float]:
    """Whole seconds, cut short at the video's ends. The smallest come first, and so win a tie."""
    if caption.start is None or caption.votes:
        return [0.0]
    start, end = span_of(caption, duration)
    steps = sorted(range(-max_shift, max_shift + 1), key=abs)
    return list(dict.fromkeys(min(max(float(step), -start), duration - end) for step in steps))


def _about_queries(record: Record, queries: Sequence[str]) -> Asked:
    """A video's relevance is its mean score for the query that fits it best."""
    edges = np.linspace(0, record.duration, max(1, round(record.duration / _QUERY_SECONDS)) + 1).tolist()
    pairs = [(query, (edges[n], edges[n + 1])) for query in queries for n in range(len(edges) - 1)]
    return Asked(pairs, lambda scores: {"relevance": scores.reshape(len(queries), -1).mean(1).max(keepdims=True)})
