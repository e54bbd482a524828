"""What `transcribe` is asked for, checked before any work."""

import logging
import os
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import torch

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder
from datamodules.shards.format.job import Facts, Made, Share, WriteReport
from datamodules.shards.format.manifest import Manifest, ShardEntry
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.workers.parallel import DEFAULT_DEADLINE_SECONDS, require_deadline
from pipeline.backbones.hub import weights_label
from pipeline.config.corpus import DEFAULT_WHISPER
from pipeline.core.devices import Precision, fastest_precision
from pipeline.corpus.extraction.processes import devices_for, on_devices, workers_for
from pipeline.corpus.extraction.storing import join_path, mirroring, require_joinable
from pipeline.corpus.transcription.narrating import Into, Narrator
from pipeline.corpus.transcription.speech import load_detector
from pipeline.corpus.transcription.whisper import Whisper

log = logging.getLogger("vidlang")


def transcribe(
    shards: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: str = DEFAULT_WHISPER,
    language: str | None = None,
    into: Into = "auto",
    beams: int = 3,
    batch_size: int | None = None,
    precision: Precision | Literal["auto"] = "auto",
    workers: int | None = None,
    device: str = "auto",
    devices: int | None = None,
    decode_deadline: float = DEFAULT_DEADLINE_SECONDS,
    rank: int = 0,
    world_size: int = 1,
) -> WriteReport:
    """Store what is said in every video as timed sentences. docs/transcribing.md describes each option.

    The result is itself a set of shards, which copies no video. Called again after an interruption, it goes on.
    """
    share, out = Share(rank, world_size), Path(out)
    require_deadline(decode_deadline)
    if into not in get_args(Into):
        raise UserError(f"--into is {into!r}; use {', '.join(get_args(Into))}")
    if beams < 1 or (batch_size is not None and batch_size < 1):
        raise UserError("--beams and --batch_size must be above zero")
    source = ShardSet(shards)
    require_joinable(source, out, "transcribe")
    # Of other programs' tars, only the first few videos have been opened.
    if not source.has_sound and (source.video is None or source.video.reencoded):
        raise UserError(f"no video in {source.location} has sound; transcribe shards prepared from videos that do")
    targets = devices_for(device, devices, source, share)
    make_writable_folder(out)
    workers = workers_for(targets) if workers is None else workers
    work = partial(_store_share, out, model, language, into, beams, batch_size, precision, workers, decode_deadline)
    return on_devices(work, source, out, share, targets, "Transcribing")


def _store_share(
    out: Path,
    model: str,
    language: str | None,
    into: Into,
    beams: int,
    batch_size: int | None,
    precision: Precision | Literal["auto"],
    workers: int,
    deadline: float,
    source: ShardSet,
    device: torch.device,
    share: Share,
    on_record: Callable[[], None] | None,
) -> WriteReport:
    whisper, label = Whisper(model, device, fastest_precision(precision, device), beams), weights_label(model)
    language = whisper.code_of(language) if language else None
    batch_size = batch_size or (16 if device.type == "cuda" else 8)

    def make(shards: list[int]) -> Generator[Made | Problem, None, None]:
        load_detector()  # Before the decoders are forked.
        return Narrator(source, whisper, label, language, into, batch_size, workers, deadline).make(shards)

    def describe(entries: list[ShardEntry], facts: Facts) -> Manifest:
        counts = sorted(((n.total(), fact.removeprefix("language ")) for fact, n in facts.items()), reverse=True)
        log.info("videos transcribed, by language: " + (", ".join(f"{n} {code}" for n, code in counts) or "none"))
        return Manifest(entries, joins=join_path(source, out))

    settings = {"model": label, "language": language or "detected", "into": into, "beams": beams}
    return mirroring(source, out, settings, make, describe, on_record).run(share, "Transcribing")
