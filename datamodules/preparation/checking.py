"""`check`: read every member of every record, measure the good ones, and name what is wrong with the others."""

import math
import os
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from datamodules.core.errors import BadSample, StorageError, UserError
from datamodules.core.limits import require_duration, require_size
from datamodules.core.progress import with_progress
from datamodules.core.record import ITEM_FIELDS, Record
from datamodules.io import storage
from datamodules.media import PICTURE_EXTENSIONS, SOUND_EXTENSIONS, probe, sound_seconds
from datamodules.media.audio import require_readable_sound
from datamodules.media.picture import is_picture
from datamodules.preparation.tally import Spread, Tally
from datamodules.shards.external.records import ForeignRecord
from datamodules.shards.folders import ForeignFolder
from datamodules.shards.format.manifest import BOX_WIDTH, Extractor
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.shards.stores import MISSING
from datamodules.workers.heartbeat import waiting_for_storage
from datamodules.workers.parallel import DEFAULT_DEADLINE_SECONDS, Lost, ordered_map, require_deadline

_ROWS_AT_ONCE = 256
_MEASURES = ("video_seconds", "captions_a_video", "caption_seconds", "caption_words")


@dataclass(frozen=True)
class CheckReport:
    """The counts and spreads are those of the good records."""

    videos: int
    captions: int
    seconds: float
    shards: int
    streams: dict[str, Extractor]
    bad: list[Problem]
    items: dict[str, int]
    """How many subtitles, questions, classes, scores and segments there are, where there are any."""
    spreads: dict[str, Spread]
    """Of `video_seconds`, `captions_a_video`, `caption_words` and, for timed captions, `caption_seconds`."""
    bad_rate: float = 0.0
    """The share of all records that are bad. A tar that cannot be opened counts with all of its records."""


@dataclass(frozen=True)
class _Job:
    """A record without its folder, which is too large to send to a worker. Only its own members are checked."""

    stored: StoredRecord
    has_media: bool
    streams: dict[str, Extractor]


@dataclass(frozen=True)
class _Measured:
    items: Counter[str]
    values: dict[str, Counter[float]]


def check(
    shards: str | os.PathLike[str], workers: int | None = None, decode_deadline: float = DEFAULT_DEADLINE_SECONDS
) -> CheckReport:
    """Read and decode every record, measure the set, and name the bad records."""
    require_deadline(decode_deadline)
    shard_set = ShardSet(shards)
    bad: list[Problem] = []
    videos, seconds = 0, 0.0
    items: Counter[str] = Counter()
    tallies: defaultdict[str, Tally] = defaultdict(Tally)
    results = ordered_map(_check_record, _jobs(shard_set, bad), workers, decode_deadline)
    faulty: list[Problem] = []
    for result in with_progress(results, "Checking", len(shard_set)):
        if isinstance(result, _Measured):
            videos, seconds = videos + 1, seconds + sum(result.values["video_seconds"])
            items += result.items
            for name, counts in result.values.items():
                for value, count in counts.items():
                    tallies[name].add(value, count)
        else:
            faulty.append(Problem(result.item.stored.key, result.reason) if isinstance(result, Lost) else result)
    spreads = {name: spread for name in _MEASURES if (spread := tallies[name].spread())}
    captions, count = items.pop("captions", 0), len(shard_set.shards)
    bad += faulty
    lost = max(len(bad), len(shard_set) - videos)
    rate = lost / (lost + videos)
    return CheckReport(videos, captions, round(seconds, 2), count, shard_set.streams, bad, dict(items), spreads, rate)


def _jobs(shard_set: ShardSet, bad: list[Problem]) -> Iterator[_Job]:
    """The records that lie whole in their tars. What is wrong with the others is added to `bad`."""
    damaged = shard_set.damaged_shards()
    for number, (folder, entry) in enumerate(shard_set.shards):
        location = folder.store.locate(entry.name)
        try:
            bad += folder.left_out(entry.name)
            records = [shard_set.read(number, record) for record in range(entry.records)]
        except StorageError:
            raise
        except UserError as error:
            bad.append(Problem(entry.name, str(error)))
            continue
        except LookupError:
            bad.append(Problem(entry.name, f"its index does not list its {entry.records} records; write it again"))
            continue
        size, fault = entry.bytes, damaged.get(location)
        if fault:
            size = 0 if fault == MISSING else storage.stat(location, patient=True).size
        cut = {stored.key for stored in records if max(map(sum, stored.members.values()), default=0) > size}
        if fault and not cut:
            bad.append(Problem(entry.name, f"it {fault}"))
        streams = folder.streams if isinstance(folder, ForeignFolder) else folder.manifest.streams
        for stored in records:
            if stored.key not in cut:
                yield _Job(stored.alone(), folder.has_media, streams)
            elif fault == MISSING:
                bad.append(Problem(stored.key, f"{entry.name} is missing"))
            else:
                cause = f"is truncated: it {fault}" if fault else "has a stale index"
                bad.append(Problem(stored.key, f"it lies past the end of {entry.name}, which {cause}"))


def _check_record(job: _Job) -> _Measured | Problem:
    stored = job.stored.alone()
    try:
        if isinstance(stored, ForeignRecord):
            measured, picture = _measure(stored.record), job.has_media and is_picture(stored.video_file())
            if not stored.record.is_annotated:
                raise BadSample("it has no captions")
            for name, extractor in job.streams.items():
                _check_stream(stored, name, extractor)
        else:
            picture = not PICTURE_EXTENSIONS.isdisjoint(stored.members)
            with waiting_for_storage():
                _check_headers(stored)
                stored.verify()
                measured = _measure(stored.record)
                for name, extractor in job.streams.items():
                    _check_stream(stored, name, extractor)
        if job.has_media and (SOUND_EXTENSIONS.isdisjoint(stored.members) or not sound_seconds(stored.video_file())):
            info = probe(stored.video_file(), decode_all=True, picture=picture)
            if info.has_audio:
                require_readable_sound(stored.video_file())
    except BadSample as error:
        return Problem(stored.key, str(error))
    return measured


def _check_headers(stored: StoredRecord) -> None:
    """Before each member, the tar must give the name and the size that the index does."""
    if "json" not in stored.members:
        raise BadSample("it has no JSON member")
    for extension, (offset, size) in stored.members.items():
        require_size(size)
        name = f"{stored.key}.{extension}"
        block = stored.read(max(0, offset - tarfile.BLOCKSIZE), tarfile.BLOCKSIZE)
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            found = f"{header.name} of {header.size} bytes"
            # A longer name goes on in an extended header.
            if (header.name, header.size) == (name[: tarfile.LENGTH_NAME], size):
                continue
        except tarfile.HeaderError:
            found = "no member"
        raise BadSample(
            f"the index is stale or the tar damaged: where {name} of {size} bytes is listed, it has {found}"
        )


def _measure(record: Record) -> _Measured:
    try:
        if not record.duration > 0:
            raise BadSample(f"it lasts {record.duration} s")
        require_duration(record.duration)
        for name, (_, noun) in ITEM_FIELDS.items():
            for item in getattr(record, name):
                if (item.start, item.end) != (None, None) and not -math.inf < item.start <= item.end < math.inf:
                    raise BadSample(f"a {noun} lasts from {item.start} s to {item.end} s")
        spans = [(c.start, c.end) for c in record.captions if c.start is not None and c.end is not None]
        values: dict[str, list[float]] = {
            "video_seconds": [record.duration],
            "captions_a_video": [len(record.captions)],
            "caption_seconds": [round(max(0.0, min(end, record.duration) - start), 3) for start, end in spans],
            "caption_words": [len(caption.text.split()) for caption in record.captions],
        }
    except (TypeError, AttributeError) as error:
        raise BadSample(f"its JSON member holds a value of the wrong type ({error})") from error
    items = Counter({name: len(getattr(record, name)) for name in ITEM_FIELDS})
    return _Measured(items, {name: Counter(some) for name, some in values.items()})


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
