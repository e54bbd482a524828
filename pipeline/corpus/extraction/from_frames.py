"""Streams that a network makes from frames: features, regions and a captioner's dense captions."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from datamodules.batches.clip_readers import FrameReader, RowGrid, row_count
from datamodules.core.errors import BadSample
from datamodules.core.limits import require_duration, require_size
from datamodules.core.record import Record
from datamodules.shards.format.job import Made
from datamodules.shards.format.writer import Problem, encode_features
from datamodules.shards.shardset import ShardSet
from datamodules.workers.heartbeat import waiting_for_storage
from datamodules.workers.parallel import Lost, ordered_map
from pipeline.backbones import Backbone
from pipeline.backbones.captioner import Captioner
from pipeline.backbones.detectors import Detector
from pipeline.core.devices import Precision, autocast
from pipeline.corpus.extraction.from_records import timed_by_row
from pipeline.corpus.extraction.storing import StreamMaker

FrameNetwork = Backbone | Detector | Captioner


@dataclass(frozen=True)
class _Piece:
    """Some consecutive rows of one record, so few that a long video never sits in memory whole."""

    shard: int
    number: int
    key: str
    span: range = range(0)
    rows: Any = ()
    """Frames from the decoder, and after the network a tensor or lists of captions."""
    record: Record | None = None
    fault: str | None = None


class FromFrames(StreamMaker):
    def __init__(
        self,
        source: ShardSet,
        stream: str,
        network: FrameNetwork,
        device: torch.device,
        batch_frames: int | None,
        workers: int,
        decoder: str,
        deadline: float,
        precision: Precision | None = None,
    ) -> None:
        extractor, on_gpu = network.extractor, device.type == "cuda"
        super().__init__(source, stream, extractor)
        self.settings = {"decoder": decoder} | ({"precision": precision} if precision else {})
        self.precision: Precision = precision or ("fp16" if on_gpu else "fp32")
        self.network, self.device, self.deadline = network.to(device), device, deadline
        if batch_frames is None:
            batch_frames = int((512 if on_gpu else 16) * min(1, (224 / extractor.size) ** 2))
        self.batch_rows = max(1, batch_frames // extractor.window)
        grid = RowGrid(extractor.rate, self.batch_rows)
        self.reader = FrameReader(
            grid, extractor.size, extractor.window, False, decoder, extractor.ends_in_black, extractor.framing
        )
        self.workers = workers

    def make(self, shards: list[int]) -> Generator[Made | Problem, None, None]:
        with closing(self._decoded(shards)) as decoded:
            # A batch never spans shards: its size moves the last bits of a result, which must not depend on the rank.
            for _, pieces in itertools.groupby(decoded, lambda piece: piece.shard):
                for _, parts in itertools.groupby(self._through_network(pieces), lambda piece: piece.number):
                    yield self._whole_video(list(parts))

    def _decoded(self, shards: list[int]) -> Generator[_Piece, None, None]:
        lost: set[tuple[int, int]] = set()
        wanted = (
            piece
            for shard in shards
            for number in range(self.source.counts[shard])
            for piece in self._pieces(shard, number)
            if (shard, number) not in lost  # Each of its other pieces might take as long to fail.
        )
        decode = partial(_decode, self.source, self.reader)
        with closing(ordered_map(decode, wanted, self.workers, self.deadline)) as results:
            for result in results:
                if isinstance(result, Lost):
                    lost.add((result.item.shard, result.item.number))
                yield replace(result.item, fault=result.reason) if isinstance(result, Lost) else result

    def _pieces(self, shard: int, number: int) -> list[_Piece]:
        stored = self.source.read(shard, number)
        piece = _Piece(shard, number, stored.key)
        try:
            require_duration(stored.record.duration)
        except BadSample as error:
            return [replace(piece, fault=str(error))]
        rows = range(row_count(stored.record.duration, self.extractor.rate))
        first, *rest = (replace(piece, span=rows[at : at + self.batch_rows]) for at in rows[:: self.batch_rows])
        return [replace(first, record=stored.record), *rest]

    def _through_network(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        """The same pieces with the network's results for frames. Short videos share a batch."""
        waiting: list[_Piece] = []
        for piece in itertools.chain(pieces, [None]):
            if piece is not None:
                waiting.append(piece)
            frames = [torch.from_numpy(piece.rows) for piece in waiting if piece.fault is None]
            if piece is not None and sum(map(len, frames)) < self.batch_rows:
                continue
            results = self._run(torch.cat(frames)) if frames else ()
            for done in waiting:
                yield replace(done, rows=results[: len(done.rows)])
                results = results[len(done.rows) :]
            waiting = []

    def _run(self, frames: torch.Tensor) -> Any:
        with torch.inference_mode(), autocast(self.device, self.precision):
            results = self.network(frames.to(self.device))
            return results if self.extractor.holds_texts else results.half().cpu()

    def _whole_video(self, parts: list[_Piece]) -> Made | Problem:
        key, record = parts[0].key, parts[0].record
        if faults := [part.fault for part in parts if part.fault is not None]:
            return Problem(key, faults[0])
        assert record is not None
        if self.extractor.holds_texts:
            texts = timed_by_row([row for part in parts for row in part.rows], self.extractor.rate, record.duration)
            return self.with_texts(record, texts)
        rows = torch.cat([part.rows for part in parts])
        try:
            require_size(rows.nbytes)
        except BadSample as error:
            return Problem(key, str(error))
        if not rows.isfinite().all():
            return Problem(key, "its features do not fit in fp16")
        return Made(record, {f"{self.stream}.npy": encode_features(rows.numpy())})


def _decode(source: ShardSet, reader: FrameReader, piece: _Piece) -> _Piece:
    if piece.fault is not None:
        return piece
    try:
        with waiting_for_storage():
            stored = source.read(piece.shard, piece.number)
            stored.video_file()  # Reads the indexes of the folders that it joins to.
        return replace(piece, rows=reader.read_rows(stored, np.array(piece.span)))
    except BadSample as error:
        return replace(piece, fault=str(error))
