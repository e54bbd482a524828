"""Writing a folder of shards as a job that can be killed, run again, and shared among hosts.

Which input goes into which shard is fixed beforehand, so hosts need no word with each other and no lock. All that
they share lies in the folder until the last of them writes the manifest:

    .unfinished/settings.json           what every host must have been asked for
    .unfinished/shard-000007.tar.json   a receipt: that shard's counts and problems, written before the tar appears
    .unfinished/rank-3-<random>/        the files that one process is writing
"""

from __future__ import annotations

import json
import logging
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from datamodules.core.errors import UserError
from datamodules.core.files import json_text, make_writable_folder, publish
from datamodules.core.progress import with_progress
from datamodules.core.record import Record
from datamodules.io.absence import source_away
from datamodules.shards.format.index import index_location
from datamodules.shards.format.manifest import MANIFEST_NAME, Manifest, ShardEntry
from datamodules.shards.format.writer import Problem, write_shard

log = logging.getLogger("vidlang")

LEFT_OUT_NAME = "left_out.jsonl"
UNFINISHED_NAME = ".unfinished"
_SETTINGS_NAME = "settings.json"

Facts = defaultdict[str, Counter[float]]
"""For each name of a fact, how many records have each value."""
_Storable = tuple[Record, dict[str, bytes]]


@dataclass(frozen=True)
class Made:
    """A record that is ready to be stored."""

    record: Record
    members: Mapping[str, bytes | Path]
    """By extension. A file is read only as it is stored."""
    dropped: tuple[str, ...] = ()
    """One reason for each caption that was left out."""
    facts: Mapping[str, float] = field(default_factory=dict)
    """Numbers to be counted over the whole job, for its manifest."""


@dataclass(frozen=True)
class WriteReport:
    """What `prepare` or `extract` stored, and what it could not.

    It covers the whole folder or, while other hosts have shards to finish, this rank's share.
    """

    videos: int
    captions: int
    shards: int
    left_out: list[Problem]
    dropped_captions: list[Problem]
    unfinished_shards: int = 0
    excluded: int = 0
    """How many of all the annotated videos were on the list given to `prepare`."""


@dataclass(frozen=True)
class Share:
    """Rank r writes the shards numbered r, r + world_size and so on."""

    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise UserError(f"--rank is {self.rank} and --world_size {self.world_size}; ranks count from 0 to one less")

    def of(self, names: list[str]) -> list[str]:
        return names[self.rank :: self.world_size]


@dataclass(frozen=True)
class ShardJob:
    out: Path
    counts: dict[str, int]
    """How many inputs each shard is made from, by the tar's name."""
    settings: dict[str, Any]
    """All that decides the shards' content, as JSON. It names no path, as hosts may mount the data anywhere."""
    make: Callable[[list[str]], Generator[Made | Problem, None, None]]
    """One result for each input of the named shards, in order."""
    describe: Callable[[list[ShardEntry], Facts], Manifest]

    def __post_init__(self) -> None:
        object.__setattr__(self, "settings", json.loads(json.dumps(self.settings)))  # As they will be read back.

    def run(self, share: Share, description: str) -> WriteReport:
        """Write this share's missing shards, and the manifest if no others are missing then."""
        make_writable_folder(self.out)
        try:
            if not self._is_whole and (report := self._work(share, description)):
                return report
        except FileNotFoundError as error:
            # Whoever writes the manifest removes the shared folder, perhaps under another host that also came last.
            if UNFINISHED_NAME not in str(error.filename):
                raise
            if not self._is_whole:
                raise UserError(
                    f"another process took over or removed the work of rank {share.rank} in {self.out}; "
                    "give each process a --rank of its own, and run the command again"
                ) from error
        manifest = Manifest.read(str(self.out))
        if manifest.settings != self.settings:
            raise UserError(f"{self.out} already holds shards; choose another --out, or delete that folder first")
        self._clear()
        problems = self.out / LEFT_OUT_NAME
        lines = problems.read_bytes().splitlines() if problems.exists() else []
        return _report(manifest.shards, map(json.loads, lines))

    @property
    def _is_whole(self) -> bool:
        return (self.out / MANIFEST_NAME).exists()

    @property
    def _shared(self) -> Path:
        return self.out / UNFINISHED_NAME

    def _work(self, share: Share, description: str) -> WriteReport | None:
        """This share's report, or None once the folder is whole."""
        self._claim()
        if self._is_whole:
            return None
        for stale in self._shared.glob(f"rank-{share.rank}-*"):
            shutil.rmtree(stale, ignore_errors=True)
        staging = self._shared / f"rank-{share.rank}-{uuid.uuid4().hex}"
        staging.mkdir()

        own, unfinished = share.of(list(self.counts)), self._unfinished()
        pending = [name for name in own if name in unfinished]
        if len(pending) < len(own):
            log.info(f"going on in {self.out}: {len(own) - len(pending)} of {len(own)} shards are finished")
        if not own:
            log.warning(f"rank {share.rank} has no work: there are only {len(self.counts)} shards to share")
        if pending:
            self._write_all(pending, description, staging)

        if unfinished := self._unfinished():
            shards, problems, _ = self._receipts(own)
            return replace(_report(shards, problems), unfinished_shards=len(unfinished))
        self._conclude(staging)
        return None

    def _write_all(self, names: list[str], description: str, staging: Path) -> None:
        with closing(self.make(names)) as made:
            results = with_progress(made, description, sum(self.counts[name] for name in names))
            with closing(results):
                for name in names:
                    self._write(name, islice(results, self.counts[name]), staging)
                next(results, None)  # Lets the bar count the last one.

    def _store(self, path: Path, records: Iterator[_Storable]) -> list[ShardEntry]:
        """The first of the shards is at `path`, and any others lie beside it."""
        return [write_shard(path, records)]

    def _claim(self) -> None:
        if not self._shared.exists():
            tar = next(
                (path for path in self.out.iterdir() if path.match("shard-*.tar") or path.name in self.counts), None
            )
            if tar and not self._shared.exists() and not self._is_whole:
                raise UserError(
                    f"{tar} was not written by vidlang, or has lost its manifest, and could be overwritten; "
                    "choose another --out"
                )
            offer = self._spare_name()
            offer.mkdir()
            publish(offer / _SETTINGS_NAME, json.dumps(self.settings))
            # A folder cannot replace one that holds a file, so of hosts that start together exactly one succeeds.
            with suppress(OSError):
                offer.rename(self._shared)
            shutil.rmtree(offer, ignore_errors=True)
        self._require_as_begun(json.loads((self._shared / _SETTINGS_NAME).read_bytes()))

    def _require_as_begun(self, begun: dict[str, Any]) -> None:
        if changes := [key for key in begun | self.settings if begun.get(key) != self.settings.get(key)]:
            key = changes[0]
            change = (
                "inputs" if key == "inputs" else f"settings ({key} was {begun.get(key)}, not {self.settings.get(key)})"
            )
            raise UserError(
                f"{self.out} holds unfinished shards that were begun with other {change}; "
                "finish them as they were begun, choose another --out, or delete that folder"
            )

    def _unfinished(self) -> set[str]:
        tars, receipts = ({path.name for path in folder.iterdir()} for folder in (self.out, self._shared))
        return {name for name in self.counts if name not in tars or f"{name}.json" not in receipts}

    def _write(self, name: str, results: Iterable[Made | Problem], staging: Path, **notes: str) -> None:
        problems: list[dict[str, str]] = []
        facts: Counter[tuple[str, float]] = Counter()

        def records() -> Iterator[_Storable]:
            for result in results:
                if isinstance(result, Problem):
                    problems.append({"what": "video", **asdict(result)})
                    continue
                key = result.record.video_id
                problems.extend({"what": "caption", "key": key, "reason": reason} for reason in result.dropped)
                facts.update(result.facts.items())
                yield result.record, {kind: _content(member) for kind, member in result.members.items()}

        entry, *more = self._store(staging / name, records())
        receipt = {"shard": asdict(entry), "problems": problems, "facts": [[*fact, n] for fact, n in facts.items()]}
        publish(staging / "receipt", json.dumps(receipt | {"more": [asdict(one) for one in more], **notes}))
        (staging / "receipt").replace(self._shared / f"{name}.json")
        for one in (*more, entry):  # The first comes last, as it marks them all as finished.
            self._move_out(staging, index_location(one.name), one.name)

    def _move_out(self, staging: Path, *names: str) -> None:
        for name in names:
            (staging / name).replace(self.out / name)

    def _receipts(self, names: Iterable[str]) -> tuple[list[ShardEntry], list[dict[str, str]], Facts]:
        shards, problems = [], []
        facts: Facts = defaultdict(Counter)
        for name in names:
            receipt = json.loads((self._shared / f"{name}.json").read_bytes())
            shards += [ShardEntry(**entry) for entry in (receipt["shard"], *receipt.get("more", ()))]
            problems += receipt["problems"]
            for fact, value, count in receipt["facts"]:
                facts[fact][value] += count
        return shards, problems, facts

    def _conclude(self, staging: Path) -> None:
        shards, problems, facts = self._receipts(self.counts)
        publish(staging / LEFT_OUT_NAME, "".join(json_text(problem) + "\n" for problem in problems))
        self._move_out(staging, LEFT_OUT_NAME)
        if not any(shard.records for shard in shards):
            # Nothing is worth keeping, and the corrected command must not be refused for differing.
            for name in self.counts:
                for file in (name, index_location(name)):
                    (self.out / file).unlink(missing_ok=True)
            self._clear()
            if not problems:
                raise UserError("every video is on the list given to --exclude; check that list")
            raise UserError(
                f"none of the {len(problems)} videos could be stored. The first, {problems[0]['key']}: "
                f"{problems[0]['reason']}. See {self.out / LEFT_OUT_NAME}"
            )
        replace(self.describe(shards, facts), settings=self.settings).write(staging)
        self._move_out(staging, MANIFEST_NAME)

    def _clear(self) -> None:
        # Renamed first, so that no host finds half of the receipts.
        with suppress(FileNotFoundError):
            self._shared.rename(self._spare_name())
        for folder in self.out.glob(f"{UNFINISHED_NAME}-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _spare_name(self) -> Path:
        return self.out / f"{UNFINISHED_NAME}-{uuid.uuid4().hex}"


@dataclass(frozen=True)
class StreamJob(ShardJob):
    """For inputs whose records are not known until they are read. `counts` has a name for each input.

    One that fills its shard goes on in shard-000007-001.tar and so on, which no other host can be writing.
    """

    inputs: dict[str, str]
    """A digest of each input, by the same names."""
    most_records: int
    most_bytes: float

    def _require_as_begun(self, begun: dict[str, Any]) -> None:
        """An input may be corrected until it has been read, as a wrong URL shows only when its turn comes."""
        super()._require_as_begun(begun | {"inputs": self.settings["inputs"]})
        for receipt in self._shared.glob("*.tar.json"):
            if json.loads(receipt.read_bytes()).get("input") != self.inputs.get(receipt.stem):
                super()._require_as_begun(begun | {"inputs": None})

    def _write_all(self, names: list[str], description: str, staging: Path) -> None:
        try:
            with closing(with_progress(names, description, len(names))) as counted:
                for name in counted:
                    with closing(self.make([name])) as results:
                        self._write(name, results, staging, input=self.inputs[name])
        except UserError:
            # No host has anything here yet, and the corrected command must not be refused for differing.
            if {path.name for path in self._shared.iterdir()} == {_SETTINGS_NAME, staging.name}:
                self._clear()
            raise

    def _store(self, path: Path, records: Iterator[_Storable]) -> list[ShardEntry]:
        entries = [write_shard(path, self._shardful(records))]
        for first in records:
            later = path.with_stem(f"{path.stem}-{len(entries):03d}")
            entries.append(write_shard(later, self._shardful(chain([first], records))))
        return entries

    def _shardful(self, records: Iterator[_Storable]) -> Iterator[_Storable]:
        size = 0
        for record in islice(records, self.most_records):
            yield record
            if (size := size + sum(map(len, record[1].values()))) >= self.most_bytes:
                return


def _content(member: bytes | Path) -> bytes:
    try:
        return member.read_bytes() if isinstance(member, Path) else member
    except OSError as error:
        raise source_away(member, error) from error


def _report(shards: list[ShardEntry], problems: Iterable[dict[str, str]]) -> WriteReport:
    found: dict[str, list[Problem]] = {"video": [], "caption": []}
    for problem in problems:
        found[problem["what"]].append(Problem(problem["key"], problem["reason"]))
    videos, captions = sum(shard.records for shard in shards), sum(shard.captions for shard in shards)
    return WriteReport(videos, captions, len(shards), found["video"], found["caption"])
