"""From a shard's records to the same records with their narration. A long video is never in memory whole."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Literal

import torch

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_duration
from datamodules.core.record import Caption, Record
from datamodules.formats.videos import CAPTIONS_FROM
from datamodules.media import read_audio
from datamodules.shards.format.job import Made
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.workers.heartbeat import waiting_for_storage
from datamodules.workers.parallel import Lost, ordered_map
from pipeline.corpus.transcription.speech import FRAME_SECONDS, SAMPLE_RATE, Sound, Window, listen, windows_of
from pipeline.corpus.transcription.whisper import Whisper

Into = Literal["auto", "captions", "subtitles"]

_PIECE_SECONDS = 3840 * FRAME_SECONDS
_WINDOWS_FOR_LANGUAGE = 3
_MOST_WAITING_VIDEOS = 1000
_NO_SOUND = "it has no sound"


@dataclass(frozen=True)
class _Piece:
    shard: int
    number: int
    start: float = 0.0
    end: float = 0.0
    sound: Sound | None = None
    fault: str | None = None


@dataclass
class _Video:
    key: str
    record: Record | None = None
    fault: str | None = None
    language: str | None = None
    sentences: list[Caption] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Narrator:
    source: ShardSet
    whisper: Whisper
    model: str
    language: str | None
    into: Into
    batch_size: int
    workers: int
    deadline: float

    def make(self, shards: list[int]) -> Generator[Made | Problem, None, None]:
        with closing(self._heard(shards)) as heard:
            # A batch never spans shards: its size moves the last bits of a result, which must not depend on the rank.
            for _, pieces in groupby(heard, lambda piece: piece.shard):
                yield from map(self._made, self._transcribed(pieces))

    def _heard(self, shards: list[int]) -> Generator[_Piece, None, None]:
        failed: set[tuple[int, int]] = set()
        wanted = (
            piece
            for shard in shards
            for number in range(self.source.counts[shard])
            for piece in self._pieces(shard, number)
            if (shard, number) not in failed
        )
        hear = partial(_hear, self.source, self.workers > 0)
        with closing(ordered_map(hear, wanted, self.workers, self.deadline)) as results:
            for result in results:
                piece = replace(result.item, fault=result.reason) if isinstance(result, Lost) else result
                if piece.fault:
                    failed.add((piece.shard, piece.number))
                yield piece

    def _pieces(self, shard: int, number: int) -> list[_Piece]:
        try:
            record = self.source.read(shard, number).record
            require_duration(record.duration)
        except BadSample as error:
            return [_Piece(shard, number, fault=str(error))]
        if self._keeps(record):
            return [_Piece(shard, number)]
        starts = [n * _PIECE_SECONDS for n in range(max(1, math.ceil(record.duration / _PIECE_SECONDS)))]
        return [_Piece(shard, number, start, min(start + _PIECE_SECONDS, record.duration)) for start in starts]

    def _keeps(self, record: Record) -> bool:
        """Whether its speech is written down already."""
        return self.into == "auto" and bool(record.subtitles or (record.captions and CAPTIONS_FROM in record.labels))

    def _transcribed(self, pieces: Iterable[_Piece]) -> Iterator[_Video]:
        """Short videos share a batch, so each waits here until the batch with its last window has run."""
        batch: list[tuple[_Video, Window]] = []
        waiting: list[_Video] = []
        for place, parts in groupby(pieces, lambda piece: (piece.shard, piece.number)):
            stored = self.source.read(*place)
            video = _Video(stored.key)
            windows = windows_of(_sounds(video, parts))
            if opening := list(islice(windows, _WINDOWS_FOR_LANGUAGE)):
                fullest = max(opening, key=lambda window: window.speech_seconds)
                video.language = self.language or self.whisper.language_of(fullest)
            for window in chain(opening, windows):
                batch.append((video, window))
                if len(batch) == self.batch_size:
                    yield from self._run(batch, waiting)
            if video.fault in (None, _NO_SOUND):
                video.record = stored.record
            waiting.append(video)
            if not batch or len(waiting) >= _MOST_WAITING_VIDEOS:
                yield from self._run(batch, waiting)
        yield from self._run(batch, waiting)

    def _run(self, batch: list[tuple[_Video, Window]], waiting: list[_Video]) -> list[_Video]:
        """Empties both lists, and returns the videos that were waiting."""
        if batch:
            results = self.whisper.transcribe([window for _, window in batch], [v.language or "" for v, _ in batch])
            for (video, _), (sentences, dropped) in zip(batch, results, strict=True):
                video.sentences += sentences
                video.dropped += dropped
        finished = waiting.copy()
        batch.clear()
        waiting.clear()
        return finished

    def _made(self, video: _Video) -> Made | Problem:
        if (record := video.record) is None:
            return Problem(video.key, video.fault or "")
        within = [replace(one, end=min(one.end or 0, record.duration)) for one in video.sentences]
        sentences = tuple(one for one in within if (one.start or 0) < (one.end or 0))
        is_annotated = bool(record.captions or record.questions or record.segments or record.scores)
        if not sentences:
            if self._keeps(record) or self.into == "subtitles" or (self.into == "auto" and is_annotated):
                return Made(record, {}, tuple(video.dropped))
            return Problem(video.key, video.fault or "no speech was found in it")
        labels = record.labels | {"speech_model": self.model, "speech_language": video.language}
        if self.into == "subtitles" or (self.into == "auto" and is_annotated):
            record = replace(record, subtitles=sentences, labels=labels)
        else:
            record = replace(record, captions=sentences, labels=labels | {CAPTIONS_FROM: "speech"})
        return Made(record, {}, tuple(video.dropped), {f"language {video.language}": 1})


def _sounds(video: _Video, pieces: Iterable[_Piece]) -> Iterator[Sound]:
    for piece in pieces:
        video.fault = video.fault or piece.fault
        if piece.sound and not video.fault:
            yield piece.sound


def _hear(source: ShardSet, is_forked: bool, piece: _Piece) -> _Piece:
    if piece.end <= piece.start:
        return piece
    if is_forked:
        torch.set_num_threads(1)  # A fork has none of its parent's threads.
    try:
        with waiting_for_storage():
            file = source.read(piece.shard, piece.number).video_file()
        samples = read_audio(file, piece.start, piece.end, SAMPLE_RATE)
    except BadSample as error:
        return replace(piece, fault=str(error))
    return replace(piece, fault=_NO_SOUND) if samples is None else replace(piece, sound=listen(samples))
