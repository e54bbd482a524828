"""A folder of tars: prepared, with a manifest, or written by another program."""

from __future__ import annotations

import hashlib
import logging
import random
import statistics
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path

from datamodules.core.errors import AccessDenied, BadSample, StorageError, StorageOutage, UserError
from datamodules.core.lazy import lazy
from datamodules.core.progress import with_progress
from datamodules.core.redaction import without_secrets
from datamodules.io import storage
from datamodules.io.outages import in_threads
from datamodules.io.storage import Stat
from datamodules.media import VideoInfo, open_video
from datamodules.shards.external.grouping import STREAM, Kind
from datamodules.shards.external.records import ASSUMED_RATE, ForeignRecord, KeptIndex, Summary
from datamodules.shards.format.index import ShardIndex, index_location, parse_index
from datamodules.shards.format.job import UNFINISHED_NAME
from datamodules.shards.format.manifest import (
    AUTHORS_WEIGHTS,
    MANIFEST_NAME,
    Extractor,
    Manifest,
    ShardEntry,
    VideoSummary,
)
from datamodules.shards.format.writer import Problem
from datamodules.shards.ordering.order import MAX_LANES, WINDOW_SHARDS
from datamodules.shards.stored import StoredRecord
from datamodules.shards.stores import MISSING, Store
from datamodules.shards.tars import Tar
from datamodules.workers.heartbeat import giving_way
from datamodules.workers.parallel import ordered_map

log = logging.getLogger("vidlang")

_OPEN_SHARDS = 2 * MAX_LANES * WINDOW_SHARDS
"""One process can need a window from every lane at once."""
_SCANNING_THREADS = 16
_PROBED_RECORDS = 16


def open_folder(store: Store, names: list[str] | None = None) -> ShardFolder:
    """`names` are the tars that will be read, if not all."""
    try:
        content = store.read_file(MANIFEST_NAME)
    except FileNotFoundError:
        content = None
    except AccessDenied as error:
        # So a store answers for a missing file if listing is not allowed, or if only the tars are signed.
        if not names:
            raise AccessDenied(f"{error}. If the tars have no manifest, name them with a brace pattern") from None
        if not _lacks_indexes(store, names):
            raise
        content = None
    if content is not None and (b'"vidlang-shards"' in content or not _lacks_indexes(store, names)):
        manifest = Manifest.parse(content, store.locate(MANIFEST_NAME))
        return ShardFolder(store, manifest, hashlib.sha256(content).hexdigest())
    if not store.is_remote and Path(store.location, UNFINISHED_NAME).exists():
        raise UserError(
            f"{store.location} is unfinished and has no {MANIFEST_NAME}; run the command that began it again"
        )
    if not (names := names or store.tar_names()):
        raise UserError(
            f"found no shards at {store.location}: it has no {MANIFEST_NAME} and lists no .tar file. Check the path, "
            "name the tars with a brace pattern, or write shards there with `vidlang prepare`"
        )
    return ForeignFolder(store, names)


def _lacks_indexes(store: Store, names: list[str] | None) -> bool:
    """Tells another program's manifest from a damaged one of ours."""
    first = [index_location(name) for name in (names or store.tar_names())[:1]]
    try:
        return bool(first) and not isinstance(store.stats(first)[first[0]], Stat)
    except AccessDenied:
        return True


class ShardFolder:
    """A folder with a manifest and, through `joins`, the folders that it was extracted from."""

    record_class = StoredRecord

    def __init__(self, store: Store, manifest: Manifest, identity: str) -> None:
        self.store, self.location, self.manifest, self._identity = store, store.location, manifest, identity
        self.entries = {entry.name: entry for entry in manifest.shards}
        self._open_shards = _OpenShards()

    @lazy
    def joined(self) -> ShardFolder | None:
        """None also when that folder is gone: features stay usable after their videos are deleted."""
        if self.manifest.joins is None or self.store.is_piped:
            return None
        store = Store(storage.join(self.location + self.store.signature, self.manifest.joins))
        with suppress(StorageOutage):
            if (folder := self._open_joined(store)) is not None:
                return folder
        self.store.wait_for_manifest()  # If that has gone as well, so has the mount of both.
        with storage.patiently():
            return self._open_joined(store)

    def _open_joined(self, store: Store) -> ShardFolder | None:
        try:
            return open_folder(store, list(self.entries))
        except UserError as error:
            if isinstance(error, StorageError):  # It may be there, and a run must not go on as if it were not.
                raise
            return None

    @property
    def video(self) -> VideoSummary | None:
        return self.manifest.video or (self.joined.video if self.joined else None)

    @property
    def has_sound(self) -> bool:
        return bool(
            self.manifest.sounds or (self.video and self.video.with_audio) or (self.joined and self.joined.has_sound)
        )

    @property
    def split(self) -> str | None:
        return self.manifest.settings.get("split") or (self.joined.split if self.joined else None)

    @property
    def is_remote(self) -> bool:
        return self.store.is_remote or bool(self.joined and self.joined.is_remote)

    @property
    def has_media(self) -> bool:
        """Whether its own tars hold videos, pictures or sounds."""
        return bool(self.manifest.video or self.manifest.sounds)

    @property
    def streams(self) -> dict[str, Extractor]:
        own, inherited = self.manifest.streams, self.joined.streams if self.joined else {}
        return own | {name: extractor for name, extractor in inherited.items() if name not in own}

    def read(self, name: str, record: int | str) -> StoredRecord:
        """The record of shard `name` with this number or key."""
        tar, index = self._open_shards.get(name, self._open)
        if (number := index.find(record) if isinstance(record, str) else record) is None:
            raise BadSample(f"{tar.location} does not hold it")
        key = index.key(number)
        joined = partial(self._read_joined, name, key) if self.manifest.joins else None
        return self.record_class(key, tar, index.members(number), joined, index.checksums(number))

    def tar(self, name: str) -> Tar:
        return self.store.tar(name, self._identity, Stat(self.entries[name].bytes, ""))

    def left_out(self, name: str) -> list[Problem]:
        """What the tar holds that is no record."""
        return []

    def damaged(self, entries: list[ShardEntry]) -> dict[str, str]:
        """The tars that are missing or of another size, each with the reason. Piped ones are checked as they come."""
        stats = {} if self.store.is_piped else self.store.stats([entry.name for entry in entries], patient=True)
        if missing := [name for name, stat in stats.items() if stat == MISSING]:
            self.store.wait_for_manifest()
            stats |= self.store.stats(missing, patient=True)
        return {
            self.store.locate(name): stat
            if isinstance(stat, str)
            else f"has {stat.size} bytes where the manifest lists {self.entries[name].bytes}"
            for name, stat in stats.items()
            if isinstance(stat, str) or stat.size != self.entries[name].bytes
        }

    def _open(self, name: str) -> tuple[Tar, ShardIndex]:
        location = self.store.locate(index_location(name))
        try:
            content = self.store.read_listed(index_location(name))
        except FileNotFoundError as error:
            raise UserError(f"{location} is missing; copy each tar together with its index") from error
        return self.tar(name), parse_index(content, location, self.entries[name].digest)

    def _read_joined(self, name: str, key: str) -> StoredRecord:
        if self.store.is_piped:
            raise UserError(f"{self.location} joins to {self.manifest.joins}, which a pipe cannot follow; use a URL")
        if self.joined is None or name not in self.joined.entries:
            raise UserError(f"{self.location} joins to {name} in {self.manifest.joins}, which is gone; put it back")
        return self.joined.read(name, key)


class ForeignFolder(ShardFolder):
    record_class = ForeignRecord

    def __init__(self, store: Store, names: list[str]) -> None:
        self._summaries = _summaries(store, names)
        super().__init__(store, Manifest([s.entry(name) for name, s in self._summaries.items()]), "")
        self._kinds = {summary.kind for summary in self._summaries.values() if summary.records}
        faults = [f"{name} {summary.fault}" for name, summary in self._summaries.items() if summary.fault]
        if left_out := sum(summary.left_out for summary in self._summaries.values()):
            faults.insert(0, f"{left_out} of the records cannot be used")
        if faults:
            more = f" ({len(faults) - 2} more tars are faulty)" * (len(faults) > 2)
            place = without_secrets(self.location)
            log.warning(f"in {place}, {' and '.join(faults[:2])}{more}; `vidlang check` names each")

    @lazy
    def video(self) -> VideoSummary | None:
        """Of the first few records."""
        if "visual" not in self._kinds:
            if self._kinds == {"features"} and not self.streams:
                reason = _width_of(next(self._first_records("features")))
                raise UserError(f"none of the first records of {self.location} can be used: {reason}")
            return None
        records = self._first_records("visual")
        infos = [info for info in ordered_map(_info_of, records, workers=1) if isinstance(info, VideoInfo)]
        if not infos:
            raise UserError(f"none of the first records of {self.location} has a readable video; run `vidlang check`")
        short_side = statistics.median_low(min(info.width, info.height) for info in infos)
        with_audio = sum(info.has_audio for info in infos)
        return VideoSummary(short_side, statistics.median_low(info.fps for info in infos), with_audio, reencoded=False)

    @lazy
    def streams(self) -> dict[str, Extractor]:
        """Arrays count only if no record has anything else. Their width is the commonest among the first few."""
        records = self._first_records("features") if self._kinds == {"features"} else ()
        if not (widths := Counter(width for width in map(_width_of, records) if isinstance(width, int))):
            return {}
        log.warning(
            f"the arrays in {without_secrets(self.location)} are taken for features at {ASSUMED_RATE:g} row a second; "
            "to give their extractor and rate, convert the tars with `vidlang prepare webdataset`"
        )
        return {STREAM: Extractor(STREAM, AUTHORS_WEIGHTS, widths.most_common(1)[0][0], ASSUMED_RATE)}

    @property
    def has_sound(self) -> bool:
        return "sound" in self._kinds or super().has_sound

    @property
    def has_media(self) -> bool:
        return self._kinds != {"features"}

    def _first_records(self, kind: Kind) -> Iterator[StoredRecord]:
        tars = ((name, summary) for name, summary in self._summaries.items() if summary.kind == kind)
        places = ((name, number) for name, summary in tars for number in range(summary.records))
        return (self.read(*place) for place in islice(places, _PROBED_RECORDS))

    def tar(self, name: str) -> Tar:
        return self.store.tar(name, "", self._summaries[name].stat)

    def left_out(self, name: str) -> list[Problem]:
        summary = self._summaries[name]
        problems = KeptIndex(self.store, name).contents(summary)[1]
        return [*problems, Problem(name, f"it {summary.fault}")] if summary.fault else problems

    def damaged(self, entries: list[ShardEntry]) -> dict[str, str]:
        return {}  # Their sizes were taken a moment ago.

    def _open(self, name: str) -> tuple[Tar, ShardIndex]:
        return self.tar(name), KeptIndex(self.store, name).contents(self._summaries[name])[0]


def _summaries(store: Store, names: list[str]) -> dict[str, Summary]:
    stats: dict[str, Stat | None] = dict.fromkeys(names)
    for name, stat in ({} if store.is_piped else store.stats(names)).items():
        if isinstance(stat, str):
            raise UserError(f"{store.locate(name)} {stat}; correct the path or the pattern")
        stats[name] = stat
    found = {name: kept for name, stat in stats.items() if (kept := KeptIndex(store, name).summary(stat))}
    if new := [name for name in names if name not in found]:

        def index(name: str) -> Summary:
            kept = KeptIndex(store, name)
            return kept.summary(stats[name]) or kept.make(stats[name])

        # Processes that open the set together each take the tars in another order, and so share the work.
        random.SystemRandom().shuffle(new)
        threads = _SCANNING_THREADS if store.is_remote and not store.is_piped else 1
        with closing(in_threads(index, new, threads)) as made:
            found.update(with_progress(made, "Indexing", len(new)))
    return {name: found[name] for name in names}


def _width_of(stored: StoredRecord) -> int | str:
    """Or else why the record cannot be used."""
    try:
        _ = stored.record
        return stored.features(STREAM).shape[1]
    except BadSample as error:
        return str(error)


def _info_of(stored: StoredRecord) -> VideoInfo | None:
    try:
        with open_video(stored.video_file()) as video:
            return video.info
    except BadSample:
        return None


_Shard = tuple[Tar, ShardIndex]


class _OpenShards:
    """The most recently used. Of threads that want the same shard, one opens it and the others wait."""

    def __init__(self) -> None:
        self._shards: OrderedDict[str, Future[_Shard] | _Shard] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _OpenShards, ()

    def get(self, name: str, open_shard: Callable[[str], _Shard]) -> _Shard:
        with self._lock:
            if is_new := name not in self._shards:
                self._shards[name] = Future()
            self._shards.move_to_end(name)
            shard = self._shards[name]
            if len(self._shards) > _OPEN_SHARDS:
                self._shards.popitem(last=False)
        if isinstance(shard, tuple):
            return shard
        if is_new:
            try:
                shard.set_result(opened := open_shard(name))
                with self._lock:
                    if name in self._shards:
                        self._shards[name] = opened  # Asking a Future takes longer than the rest of this.
            except BaseException as error:
                with self._lock:
                    self._shards.pop(name, None)
                shard.set_exception(error)
        elif not shard.done():
            with giving_way():
                wait([shard])
        return shard.result()
