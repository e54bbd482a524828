"""What `curate` is asked for, and the order of its work."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder
from datamodules.shards.format.job import Share, WriteReport
from datamodules.shards.format.manifest import MANIFEST_NAME, Manifest
from datamodules.shards.shardset import ShardSet
from datamodules.workers.parallel import DEFAULT_DEADLINE_SECONDS, available_cores, require_deadline
from pipeline.backbones.hub import weights_label
from pipeline.config.corpus import DEFAULT_SCORER, NO_SCORER, Criteria
from pipeline.core.devices import Precision, fastest_precision, pick_device
from pipeline.corpus.curation import scorers
from pipeline.corpus.curation.fingerprints import NO_FINGERPRINT, Fingerprinter
from pipeline.corpus.curation.fit import NO_CAPTIONS, NO_RELEVANCE, Judge
from pipeline.corpus.curation.measurements import Measurement, open_arrays, write_arrays
from pipeline.corpus.curation.selection import Measured, Selection, require_categories
from pipeline.corpus.curation.view import CurationReport, write_view
from pipeline.corpus.extraction.command import extract
from pipeline.corpus.extraction.processes import devices_for, on_devices, workers_for
from pipeline.corpus.extraction.storing import digest_of, inputs_digest, require_joinable
from pipeline.hub.exporting import find_model

log = logging.getLogger("vidlang")

MEASUREMENTS_NAME = "measurements"
_MISMATCHED_NAME = "mismatched.safetensors"

Location = str | os.PathLike[str]


def curate(
    shards: Location,
    out: Location,
    *,
    scorer: Location = DEFAULT_SCORER,
    min_score: float | None = None,
    max_shift: int = 10,
    keep_duplicates: bool = False,
    test_shards: Location | Sequence[Location] = (),
    categories: str | Sequence[str] = (),
    queries: str | Sequence[str] = (),
    keep_share: float | None = None,
    measurements: Location | None = None,
    precision: Precision | Literal["auto"] = "auto",
    workers: int | None = None,
    device: str = "auto",
    devices: int | None = None,
    decode_deadline: float = DEFAULT_DEADLINE_SECONDS,
    rank: int = 0,
    world_size: int = 1,
) -> CurationReport:
    """Write a view of the shards with the videos and captions worth keeping. docs/curating.md describes each option.

    The view is itself a set of shards, which copies no video. Called again after an interruption, it goes on.
    """
    name, share, out = os.fspath(scorer), Share(rank, world_size), Path(out)
    criteria = Criteria(
        name, min_score, max_shift, keep_duplicates, _several(categories), _several(queries), keep_share
    )
    require_deadline(decode_deadline)
    source, tests = ShardSet(shards), [ShardSet(one) for one in _several(test_shards)]
    require_joinable(source, out, "curate")
    for one in (source, *tests):
        one.require_whole()
    is_public = name != NO_SCORER and scorers.is_image_text(name)
    label = name if name == NO_SCORER else weights_label(name) if is_public else find_model(name).model().digest
    settings = asdict(criteria) | {"scorer": label, "test_shards": [inputs_digest(test) for test in tests]}
    root = out / MEASUREMENTS_NAME if measurements is None else Path(measurements)
    if _is_finished(out, root, settings | {"inputs": inputs_digest(source)}):
        return CurationReport.read(out)
    if criteria.categories:
        require_categories(source, criteria.categories)
    fingerprinter = Fingerprinter.suiting(source, tests) if tests or not keep_duplicates else None
    targets = devices_for(device, devices, source, share, runs_network=name != NO_SCORER)
    make_writable_folder(out)

    seen, captions, relevance = source, None, None
    if name != NO_SCORER and (criteria.queries or any(entry.captions for _, entry in source.shards)):
        if is_public and not scorers.stream_of(name, source):
            scorers.require_frames(name, source, world_size)
            frames = root / f"frames-{digest_of([label, inputs_digest(source)])}"
            if not (frames / MANIFEST_NAME).exists():
                options: dict[str, Any] = {"workers": workers, "device": device, "devices": devices}
                options["precision"] = fastest_precision(precision, pick_device(device))
                extract(shards, name, frames, stream="scorer", decode_deadline=decode_deadline, **options)
            seen = ShardSet(frames)
        scoring = _Scoring(criteria, label, is_public, seen.given_location, root, precision, decode_deadline)
        captions, relevance = scoring.measurements(source)
        if scoring.is_needed(source, share):
            work = partial(scoring.run, workers_for(targets) if workers is None else workers)
            on_devices(work, source, root, share, targets, "Scoring")

    workers = available_cores() if workers is None else workers
    prints = []
    if fingerprinter:
        prints = [Measurement.under(root, "fingerprints", s, NO_FINGERPRINT, fingerprinter) for s in (source, *tests)]
        for each in prints:
            measure = partial(fingerprinter.measure, each.source, workers, decode_deadline)
            each.take(share, measure, "Fingerprinting", None)
    if world_size > 1:
        return CurationReport(len(source), sum(entry.captions for _, entry in source.shards), is_finished=False)

    _warn_of_unread(prints[1:])
    mismatched = open_arrays(captions.folder / _MISMATCHED_NAME).get_tensor("score") if captions else np.empty(0)
    measured = Measured(captions, relevance, prints[0] if prints else None, prints[1:])
    return write_view(Selection(source, criteria, measured, mismatched), out, settings, workers)


@dataclass(frozen=True)
class _Scoring:
    """The work that needs the scorer, in a form that can be sent to the process of each device."""

    criteria: Criteria
    label: str
    is_public: bool
    seen: str
    """The shards that the scorer reads: the source, or the embeddings of its frames."""
    root: Path
    precision: Precision | Literal["auto"]
    deadline: float

    def measurements(self, source: ShardSet) -> tuple[Measurement, Measurement | None]:
        queries, streams = self.criteria.queries, source.streams
        captions = Measurement.under(
            self.root, "captions", source, NO_CAPTIONS, self.label, streams, self.criteria.max_shift
        )
        relevance = Measurement.under(self.root, "relevance", source, NO_RELEVANCE, self.label, streams, queries)
        return captions, relevance if queries else None

    def is_needed(self, source: ShardSet, share: Share) -> bool:
        captions, relevance = self.measurements(source)
        is_calibrated = (captions.folder / _MISMATCHED_NAME).exists()
        return bool(captions.missing(share) or (relevance and relevance.missing(share)) or not is_calibrated)

    def run(
        self, workers: int, source: ShardSet, device: torch.device, share: Share, on_record: Callable[[], None] | None
    ) -> WriteReport:
        name, seen = self.criteria.scorer, ShardSet(self.seen)
        scorer: scorers.Scorer = (
            scorers.ImageTextScorer(name, seen, device, fastest_precision(self.precision, device))
            if self.is_public
            else scorers.ExportScorer(name, seen, device)
        )
        judge, (captions, relevance) = Judge(source, seen, scorer, workers, self.deadline), self.measurements(source)
        captions.take(share, partial(judge.captions, self.criteria.max_shift), "Scoring", on_record)
        if relevance:
            relevance.take(share, partial(judge.relevance, self.criteria.queries), "Querying", None)
        if share.rank == 0 and not (path := captions.folder / _MISMATCHED_NAME).exists():
            write_arrays(path, {"score": judge.mismatched()})
        return WriteReport(0, 0, 0, [], [])


def _several(given: Location | Sequence[Location]) -> tuple[str, ...]:
    return tuple(os.fspath(one) for one in ([given] if isinstance(given, str | os.PathLike) else given))


def _is_finished(out: Path, root: Path, settings: dict[str, Any]) -> bool:
    """Raises UserError if `out` holds other work, before hours of measuring."""
    if not (out / MANIFEST_NAME).exists():
        return False
    if Manifest.read(str(out)).settings != json.loads(json.dumps(settings)):
        remedy = f". With --measurements {root}, nothing is measured twice" * root.exists()
        raise UserError(f"{out} already holds other shards; choose another --out{remedy}")
    return True


def _warn_of_unread(tests: list[Measurement]) -> None:
    for test in tests:
        if faults := [why for shard in range(len(test.source.shards)) for why in test.faults(shard).values()]:
            log.warning(
                f"{len(faults)} videos of {test.source.location} cannot be read ({faults[0]}), so copies of them stay"
            )
