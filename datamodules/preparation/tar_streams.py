"""`prepare webdataset`: other programs' tars, from any stream, to indexed shards."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from datamodules.core.errors import BadSample, UserError
from datamodules.core.lazy import lazy
from datamodules.core.limits import require_duration
from datamodules.core.record import Source
from datamodules.io import cache, storage
from datamodules.media.picture import is_picture
from datamodules.preparation.exclusion import Exclusion
from datamodules.preparation.feature_files import FILES_SAMPLED, Features, manifest_of, settings_of
from datamodules.preparation.media_files import Loaded, MediaFiles, made_from
from datamodules.shards.external.grouping import Kind, group
from datamodules.shards.external.records import ForeignRecord
from datamodules.shards.external.streams import Stream, streams_in, unpack
from datamodules.shards.format.job import Facts, Made, Share, StreamJob, WriteReport
from datamodules.shards.format.manifest import Manifest, ShardEntry, stream_name_for
from datamodules.shards.format.writer import Problem, encode_features
from datamodules.workers.parallel import Lost, ordered_map

_COPIED_AT_ONCE = 2**20


@dataclass
class TarStreams:
    """Each tar is a unit of work: it is fetched, grouped as training would group it, and written as shards."""

    typed: str
    media: MediaFiles
    features: Features | None
    exclusion: Exclusion | None
    workers: int | None
    deadline: float

    def __post_init__(self) -> None:
        self._streams = {f"shard-{number:06d}.tar": one for number, one in enumerate(streams_in(self.typed))}
        self._held: tuple[Stream, list[ForeignRecord], list[Problem]] | None = None
        self._excluded, self._last_id = 0, ""

    def write(self, out: Path, settings: dict[str, Any], share: Share) -> WriteReport:
        if any(Path(stream.location).parent == out.resolve() for stream in self._streams.values()):
            raise UserError(f"{out} holds the tars that are to be read; choose another --out")
        settings = settings | (settings_of(self.features) if self.features else self.media.settings)
        inputs = {name: cache.name_for(stream.identity)[:16] for name, stream in self._streams.items()}
        settings["exclude"] = self.exclusion and cache.name_for(self.exclusion.ids)[:16]
        settings["inputs"] = cache.name_for(inputs)[:16]
        limits = settings["shard_records"], settings["shard_megabytes"] * 1e6
        job = StreamJob(out, dict.fromkeys(inputs, 1), settings, self._make, self._describe, inputs, *limits)
        report = job.run(share, "Preparing")
        if self.exclusion and self._last_id:
            self.exclusion.report(self._last_id)
        return replace(report, excluded=self._excluded)

    def _make(self, names: list[str]) -> Generator[Made | Problem, None, None]:
        load = partial(_load_array, self.features, self._width) if self.features else partial(_load_media, self.media)
        for name in names:
            records, problems = self._open(self._streams[name])
            yield from (problem for problem in problems if self._is_kept(problem.key))
            kept = [stored for stored in records if self._is_kept(unquote(stored.key))]
            with closing(ordered_map(partial(_convert, load), kept, self.workers, self.deadline)) as results:
                for result in results:
                    yield Problem(unquote(result.item.key), result.reason) if isinstance(result, Lost) else result

    def _open(self, stream: Stream) -> tuple[list[ForeignRecord], list[Problem]]:
        if self._held is None or self._held[0] != stream:
            # Once a tar has come, the store works, and an outage gets the whole wait.
            with storage.patiently() if self._held else nullcontext():
                tar, members, fault = unpack(stream, self.media.scratch)
            kinds: list[Kind] = ["features"] if self.features else ["visual", "sound", "features"]
            found = group(members, fault, kinds, self.features.array if self.features else None)
            problems = [Problem(unquote(problem.key), problem.reason) for problem in found.left_out]
            if fault or not (found.records or problems):
                problems.append(Problem(stream.label, f"it {fault or 'holds no records'}"))
            self._held = stream, [ForeignRecord(key, tar, spans) for key, spans in found.records.items()], problems
        return self._held[1:]

    def _is_kept(self, video_id: str) -> bool:
        is_excluded = self.exclusion is not None and self.exclusion.holds(video_id)
        self._excluded, self._last_id = self._excluded + is_excluded, video_id
        return not is_excluded

    @lazy
    def _width(self) -> int:
        """The commonest among the first records of the first tar, so that all hosts agree."""
        assert self.features is not None
        first = next(iter(self._streams.values()))
        records, problems = self._open(first)
        widths: Counter[int] = Counter()
        for stored in islice(records, FILES_SAMPLED):
            try:
                widths[stored.alone().array(self.features.array).shape[1]] += 1
            except BadSample as error:
                problems = [Problem(unquote(stored.key), str(error)), *problems]
        if not widths:
            raise UserError(f"found no usable features in {first.label}. {problems[0].key}: {problems[0].reason}")
        return widths.most_common(1)[0][0]

    def _describe(self, shards: list[ShardEntry], facts: Facts) -> Manifest:
        if self.features is None:
            return self.media.describe(shards, facts)
        return manifest_of(self.features, shards, int(facts["width"].most_common(1)[0][0]))


def _convert(load: partial[Loaded], stored: ForeignRecord) -> Made | Problem:
    stored = stored.alone()  # What it reads is then freed with it.
    try:
        return made_from(stored.described, (), partial(load, stored))
    except BadSample as error:
        return Problem(unquote(stored.key), str(error))


def _load_media(media: MediaFiles, stored: ForeignRecord) -> Loaded:
    if stored.media_extension is None:
        raise BadSample("it has only an array; to store those, name the tars with --features")
    with tempfile.TemporaryDirectory(dir=media.scratch) as folder:
        # video2dataset calls a picture .mp4, and training reads it as the picture that it is.
        path = Path(folder, "member." + ("png" if is_picture(stored.video_file()) else stored.media_extension))
        with path.open("wb") as file:
            shutil.copyfileobj(stored.video_file(), file, _COPIED_AT_ONCE)
        members, duration, facts = media.load(Source(stored.described, path))
        return (
            {kind: one.read_bytes() if isinstance(one, Path) else one for kind, one in members.items()},
            duration,
            facts,
        )


def _load_array(features: Features, width: int, stored: ForeignRecord) -> Loaded:
    rows = stored.array(features.array)
    if rows.shape[1] != width:
        raise BadSample(f"its features have the shape {rows.shape}, and the others (rows, {width})")
    require_duration(duration := len(rows) / features.rate)
    return {f"{stream_name_for(features.extractor)}.npy": encode_features(rows)}, duration, {"width": width}
