"""`check`: read every member of every record, and name what is wrong."""

import os
from dataclasses import dataclass

import numpy as np

from datamodules.errors import BadSample, UserError
from datamodules.media import PICTURE_EXTENSIONS, probe
from datamodules.parallel import ordered_map
from datamodules.progress import with_progress
from datamodules.shards import storage
from datamodules.shards.manifest import BOX_WIDTH, Extractor
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.shards.writer import Problem

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class CheckReport:
    """`videos`, `captions` and `seconds` count the good records."""

    videos: int
    captions: int
    seconds: float
    shards: int
    streams: dict[str, Extractor]
    bad: list[Problem]


def check(shards: str | os.PathLike[str], workers: int | None = None) -> CheckReport:
    shard_set = ShardSet(shards)
    missing = {location for location, reason in shard_set.damaged_shards().items() if reason == "is missing"}
    bad: list[Problem] = []
    jobs = []
    for number, (folder, entry) in enumerate(shard_set.shards):
        try:
            if entry.records:
                shard_set.read(number, 0)
        except UserError as error:
            bad.append(Problem(entry.name, str(error)))
            continue
        if storage.join(folder.location, entry.name) in missing:
            keys = (shard_set.read(number, record).key for record in range(entry.records))
            bad += [Problem(key, f"{entry.name} is missing") for key in keys]
        else:
            jobs.append((number, entry.records, folder.manifest))

    # Only a folder's own members are checked, so that a record travels to its worker without the folder.
    records = (
        (StoredRecord(stored.key, stored.shard, stored.members, None), manifest.video is not None, manifest.streams)
        for number, count, manifest in jobs
        for stored in (shard_set.read(number, record) for record in range(count))
    )
    videos, captions, seconds = 0, 0, 0.0
    for result in with_progress(ordered_map(_check_record, records, workers), "Checking", sum(j[1] for j in jobs)):
        if isinstance(result, Problem):
            bad.append(result)
        else:
            videos, captions, seconds = videos + 1, captions + result[0], seconds + result[1]
    return CheckReport(videos, captions, round(seconds, 2), len(shard_set.shards), shard_set.streams, bad)


def _check_record(job: tuple[StoredRecord, bool, dict[str, Extractor]]) -> tuple[int, float] | Problem:
    stored, has_video, streams = job
    try:
        record = stored.record
        if has_video:
            probe(stored.video_file(), decode_all=True, picture=not PICTURE_EXTENSIONS.isdisjoint(stored.members))
        for name, extractor in streams.items():
            _check_stream(stored, name, extractor)
    except BadSample as error:
        return Problem(stored.key, str(error))
    return len(record.captions), record.duration


def _check_stream(stored: StoredRecord, name: str, extractor: Extractor) -> None:
    if extractor.holds_texts:
        for text in stored.texts(name):
            if text.start is None or text.end is None or not 0 <= text.start <= text.end:
                raise BadSample(f"one of its {name} texts lasts from {text.start} s to {text.end} s")
        return
    rows = stored.rows(name, extractor)
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        values = rows.read(first, min(first + _ROWS_AT_ONCE, len(rows)))
        if extractor.kind == "regions":
            _check_regions(values[..., extractor.width :].astype(np.float32), name)


def _check_regions(values: np.ndarray, name: str) -> None:
    """`values` is `(rows, slots, 5 + classes)`. A slot that holds no region is zero."""
    boxes, classes = values[..., :BOX_WIDTH], values[..., BOX_WIDTH:]
    totals = classes.sum(-1)
    if boxes.min() < 0 or boxes.max() > 1 or (boxes[..., 2:4] < boxes[..., :2]).any():
        raise BadSample(f"one of its {name} boxes does not lie inside the frame")
    if classes.min() < 0 or ((totals != 0) & (np.abs(totals - 1) > 0.01)).any():
        raise BadSample(f"one of its {name} class distributions does not sum to one")
    if not totals[:, 0].all():
        raise BadSample(f"one of its {name} rows holds no region")
