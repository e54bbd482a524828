"""Streams that a network makes from frames: features, regions and a captioner's dense captions."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from datamodules.clip_readers import FrameReader, RowGrid, row_count
from datamodules.errors import BadSample
from datamodules.loading import load_in_order
from datamodules.parallel import available_cores
from datamodules.record import Record
from datamodules.shards.shardset import ShardSet
from datamodules.shards.writer import Problem, encode_features, encode_texts
from pipeline.backbones import Backbone
from pipeline.backbones.captioner import Captioner
from pipeline.backbones.detectors import Detector
from pipeline.extraction.from_records import timed_by_row
from pipeline.extraction.storing import Made, StreamMaker

FrameNetwork = Backbone | Detector | Captioner


@dataclass(frozen=True)
class _Piece:
    """Some consecutive rows of one record."""

    number: int
    key: str
    record: Record | None = None
    rows: Any = ()
    """Frames from the loader, and after the network a tensor or lists of captions."""
    fault: str | None = None


class FromFrames(StreamMaker):
    def __init__(
        self,
        source: ShardSet,
        network: FrameNetwork,
        device: torch.device,
        batch_frames: int | None,
        workers: int | None,
        decoder: str,
    ) -> None:
        extractor, on_gpu = network.extractor, device.type == "cuda"
        super().__init__(source, extractor)
        self.network, self.device = network.to(device), device
        if batch_frames is None:
            batch_frames = int((512 if on_gpu else 16) * min(1, (224 / extractor.size) ** 2))
        self.batch_rows = max(1, batch_frames // extractor.window)
        grid = RowGrid(extractor.rate, self.batch_rows)
        self.reader = FrameReader(grid, extractor.size, extractor.window, decoder=decoder)
        self.workers = workers if workers is not None else min(8, available_cores()) if on_gpu else 1

    def make(self, shard: int) -> Generator[Made, None, None]:
        with closing(load_in_order(_Pieces(self.source, shard, self.reader), self.workers)) as pieces:
            for _, parts in itertools.groupby(self._through_network(pieces), lambda piece: piece.number):
                yield self._whole_video(list(parts))

    def _through_network(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        """The same pieces with the network's results for frames. Short videos share a batch."""
        waiting: list[_Piece] = []
        for piece in itertools.chain(pieces, [None]):
            if piece is not None:
                waiting.append(piece)
            frames = [piece.rows for piece in waiting if piece.fault is None]
            if piece is not None and sum(map(len, frames)) < self.batch_rows:
                continue
            results = self._run(torch.cat(frames)) if frames else ()
            for done in waiting:
                yield replace(done, rows=results[: len(done.rows)])
                results = results[len(done.rows) :]
            waiting = []

    def _run(self, frames: torch.Tensor) -> Any:
        kind = self.device.type
        with torch.inference_mode(), torch.autocast(kind, torch.float16, enabled=kind == "cuda"):
            results = self.network(frames.to(self.device))
            return results if self.extractor.holds_texts else results.half().cpu()

    def _whole_video(self, parts: list[_Piece]) -> Made:
        key, record = parts[0].key, parts[0].record
        if faults := [part.fault for part in parts if part.fault is not None]:
            return Problem(key, faults[0])
        assert record is not None
        if self.extractor.holds_texts:
            texts = timed_by_row([row for part in parts for row in part.rows], self.extractor.rate, record.duration)
            self.without_texts += not texts
            return record, encode_texts(texts, record.duration)
        rows = torch.cat([part.rows for part in parts])
        if not rows.isfinite().all():
            return Problem(key, "its features do not fit in fp16")
        return record, encode_features(rows.numpy())


class _Pieces:
    """One shard's frames in pieces of bounded size, so that a long video never sits in memory whole."""

    def __init__(self, shards: ShardSet, shard: int, reader: FrameReader) -> None:
        self.shards, self.shard, self.reader = shards, shard, reader
        self.pieces = [(number, first) for number in range(shards.counts[shard]) for first in self._first_rows(number)]

    def _first_rows(self, number: int) -> range:
        try:
            rows = row_count(self.shards.read(self.shard, number).record.duration, self.reader.grid.rate)
        except BadSample:
            rows = 1  # Reading that one piece reports the fault.
        return range(0, rows, self.reader.grid.max_rows)

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, item: int) -> _Piece:
        number, first = self.pieces[item]
        stored, grid = self.shards.read(self.shard, number), self.reader.grid
        try:
            rows = np.arange(first, min(first + grid.max_rows, row_count(stored.record.duration, grid.rate)))
            return _Piece(number, stored.key, stored.record, torch.from_numpy(self.reader.read_rows(stored, rows)))
        except BadSample as error:
            return _Piece(number, stored.key, fault=str(error))
