"""`extract`: video shards to feature shards that join to them by key."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from datamodules.clip_readers import FrameReader, RowGrid, row_count
from datamodules.errors import BadSample, UserError
from datamodules.loading import load_in_order
from datamodules.media import DEFAULT_DECODER
from datamodules.parallel import available_cores
from datamodules.progress import with_progress
from datamodules.record import Record
from datamodules.shards import storage
from datamodules.shards.manifest import Manifest
from datamodules.shards.shardset import ShardSet
from datamodules.shards.writer import Problem, WriteReport, claim_folder, conclude, encode_features, write_shard
from pipeline.backbones import Backbone, build_backbone
from pipeline.backbones.catalogue import RANDOM
from pipeline.devices import pick_device, seeded
from pipeline.video_input import warn_if_coarse


@dataclass(frozen=True)
class _Piece:
    """Some consecutive rows of one record: frames from the loader, and features after the backbone."""

    number: int
    key: str
    record: Record | None
    rows: torch.Tensor | str
    """The reason, if they could not be read."""


def extract(
    shards: str | os.PathLike[str],
    backbone: str,
    out: str | os.PathLike[str],
    *,
    weights: str | None = None,
    stream: str | None = None,
    rate: float = 1.0,
    size: int | None = None,
    window: int | None = None,
    batch_frames: int | None = None,
    workers: int | None = None,
    device: str = "auto",
    decoder: str = DEFAULT_DECODER,
) -> WriteReport:
    """Store `rate` rows of fp16 features for each second of every video, as the stream `stream`.

    The result holds the captions too, so it trains without the videos.
    """
    source, out = ShardSet(shards), Path(out)
    if source.video is None:
        raise UserError(f"{source.location} holds no video; extract from the shards that `vidlang prepare` wrote")
    if len(source.folders) > 1:
        raise UserError(f"{source.location} names {len(source.folders)} folders; extract from each into its own")
    stream = stream or re.sub(r"[^a-z0-9]+", "_", backbone.lower())
    if not re.fullmatch(r"[a-z0-9_]+", stream):
        raise UserError(f"the stream name {stream!r} may hold only lower-case letters, digits and underscores")
    target = pick_device(device)
    claim_folder(out)
    with seeded(0):  # So that random weights, if asked for, are the same for every split.
        network = build_backbone(backbone, weights, rate=rate, size=size, window=window).to(target)
    extractor = network.extractor
    if extractor.weights == RANDOM and weights is None:
        raise UserError(f"{backbone} has no published weights; give --weights a file, or `random` if you mean that")
    warn_if_coarse(source, extractor)

    batch_rows = max(1, (batch_frames or (512 if target.type == "cuda" else 16)) // extractor.window)
    reader = FrameReader(RowGrid(rate, batch_rows), extractor.size, extractor.window, decoder=decoder)
    if workers is None:
        workers = min(8, available_cores()) if target.type == "cuda" else 1
    left_out: list[Problem] = []
    entries = []
    ticks = with_progress(range(len(source)), "Extracting", len(source))
    for shard, (_, entry) in enumerate(source.shards):
        with closing(load_in_order(_Pieces(source, shard, reader), workers)) as pieces:
            videos = _whole_videos(_through_backbone(pieces, network, batch_rows, target), left_out, ticks)
            members = ((record, {f"{stream}.npy": encode_features(rows)}) for record, rows in videos)
            entries.append(write_shard(out / entry.name, members))
    next(ticks, None)

    report = conclude(out, entries, left_out, [])
    (folder,) = source.folders
    joins = folder if storage.is_remote(folder) else os.path.relpath(folder, out.resolve())
    Manifest(entries, streams={stream: extractor}, joins=joins).write(out)
    return report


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
            return _Piece(number, stored.key, None, str(error))


def _through_backbone(
    pieces: Iterable[_Piece], backbone: Backbone, batch_rows: int, device: torch.device
) -> Iterator[_Piece]:
    """The same pieces with features for frames. Short videos share a batch."""
    waiting: list[_Piece] = []
    for piece in itertools.chain(pieces, [None]):
        if piece is not None:
            waiting.append(piece)
        frames = [piece.rows for piece in waiting if not isinstance(piece.rows, str)]
        if piece is not None and sum(map(len, frames)) < batch_rows:
            continue
        features: Iterator[torch.Tensor] = iter(())
        if frames:
            with torch.inference_mode(), torch.autocast(device.type, torch.float16, enabled=device.type == "cuda"):
                features = iter(backbone(torch.cat(frames).to(device)).half().cpu().split([len(f) for f in frames]))
        for done in waiting:
            yield done if isinstance(done.rows, str) else _Piece(done.number, done.key, done.record, next(features))
        waiting = []


def _whole_videos(
    pieces: Iterable[_Piece], left_out: list[Problem], ticks: Iterator[int]
) -> Iterator[tuple[Record, np.ndarray]]:
    for _, group in itertools.groupby(pieces, lambda piece: piece.number):
        next(ticks)
        parts = list(group)
        rows = [part.rows for part in parts if not isinstance(part.rows, str)]
        faults = [part.rows for part in parts if isinstance(part.rows, str)]
        if not all(part.isfinite().all() for part in rows):
            faults.append("its features do not fit in fp16")
        if faults:
            left_out.append(Problem(parts[0].key, faults[0]))
        else:
            assert parts[0].record is not None
            yield parts[0].record, torch.cat(rows).numpy()
