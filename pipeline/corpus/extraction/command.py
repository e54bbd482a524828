"""What `extract` is asked for, checked before any work, and which maker serves it."""

import math
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder
from datamodules.media import DEFAULT_DECODER
from datamodules.shards.format.job import Share, WriteReport
from datamodules.shards.format.manifest import StreamKind, stream_name_for
from datamodules.shards.shardset import ShardSet
from datamodules.workers.parallel import DEFAULT_DEADLINE_SECONDS, require_deadline
from pipeline.backbones import OwnBackbone, build_backbone
from pipeline.backbones.captioner import Captioner
from pipeline.backbones.catalogue import build_own_backbone, is_random_unasked
from pipeline.backbones.detectors import DETECTORS, build_detector
from pipeline.core.devices import Precision, seeded
from pipeline.corpus.extraction.from_frames import FrameNetwork, FromFrames
from pipeline.corpus.extraction.from_records import CaptionFile, Detections, Verbs
from pipeline.corpus.extraction.processes import devices_for, on_devices, workers_for
from pipeline.corpus.extraction.storing import StreamMaker, store
from pipeline.models.common.video_input import warn_if_coarse
from pipeline.streams.choosing import AUTO, TINY

_FRAME_FLAGS = ("rate", "size", "batch_frames", "precision")
_FEATURES: tuple[StreamKind, tuple[str, ...]] = ("features", ("weights", "window", *_FRAME_FLAGS))
_OTHERS: dict[str, tuple[StreamKind, tuple[str, ...]]] = {
    **dict.fromkeys(DETECTORS, ("regions", ("weights", "regions", *_FRAME_FLAGS))),
    "colour_regions": ("regions", ("regions", *_FRAME_FLAGS)),
    "verbs": ("actions", ("verbs",)),
    "captioner": ("dense_captions", ("weights", "regions", *_FRAME_FLAGS)),
    "caption_file": ("dense_captions", ("annotations", "format", "videos")),
    "detections": ("dense_captions", ("from_stream", "regions")),
}
"""What each name makes, and the flags that it takes. Any other name is that of a backbone for features."""


def extract(
    shards: str | os.PathLike[str],
    backbone: str | OwnBackbone,
    out: str | os.PathLike[str],
    *,
    weights: str | None = None,
    stream: str | None = None,
    rate: float | None = None,
    size: int | None = None,
    window: int | None = None,
    regions: int | None = None,
    verbs: str | os.PathLike[str] | None = None,
    annotations: str | os.PathLike[str] | None = None,
    format: str | None = None,
    videos: str | os.PathLike[str] | None = None,
    from_stream: str | None = None,
    batch_frames: int | None = None,
    workers: int | None = None,
    device: str = "auto",
    devices: int | None = None,
    precision: Precision | None = None,
    decoder: str = DEFAULT_DECODER,
    decode_deadline: float = DEFAULT_DEADLINE_SECONDS,
    rank: int = 0,
    world_size: int = 1,
) -> WriteReport:
    """Store what `backbone` makes of every video as the stream `stream`. docs/extracting.md describes each option.

    The result holds the captions too, so it trains without the videos. Called again after an interruption, it goes on.
    `devices` processes share this host's shards: by default one for each GPU, or one on a CPU.
    """
    name = backbone if isinstance(backbone, str) else backbone.name
    kind, flags = _OTHERS.get(name, _FEATURES) if isinstance(backbone, str) else _FEATURES
    share = Share(rank, world_size)
    require_deadline(decode_deadline)
    numbers = {"rate": rate, "size": size, "window": window, "regions": regions, "batch_frames": batch_frames}
    names = {"weights": weights, "verbs": verbs, "annotations": annotations, "format": format, "videos": videos}
    _check_flags(name, flags, {**numbers, **names, "from_stream": from_stream, "precision": precision})
    source, out = ShardSet(shards), Path(out)
    if source.video is None and "size" in flags:
        raise UserError(f"{source.location} holds no video; extract from the shards that `vidlang prepare` wrote")
    if len(source.folders) > 1:
        raise UserError(f"{source.location} names {len(source.folders)} folders; extract from each into its own")
    stream = stream or stream_name_for(name)
    _check_stream_name(stream, kind, source)
    targets = devices_for(device, devices, source, share, backbone, runs_network="size" in flags)
    make_writable_folder(out)

    make: Callable[[ShardSet, torch.device], StreamMaker]
    if backbone == "verbs":
        make = partial(_from_records, Verbs, (stream, _path(verbs)))
    elif backbone == "caption_file":
        make = partial(_from_records, CaptionFile, (stream, _path(annotations), format, _path(videos)))
    elif backbone == "detections":
        make = partial(_from_records, Detections, (stream, from_stream, regions))
    else:
        workers = workers_for(targets) if workers is None else workers
        build = partial(_frame_network, kind, backbone, weights, rate or 1.0, size, window, regions)
        make = partial(_from_frames, build, stream, batch_frames, workers, decoder, decode_deadline, precision)
    return on_devices(partial(_store_share, make, regions, out), source, out, share, targets, "Extracting")


def _store_share(
    make: Callable[[ShardSet, torch.device], StreamMaker],
    regions: int | None,
    out: Path,
    source: ShardSet,
    device: torch.device,
    share: Share,
    on_record: Callable[[], None] | None,
) -> WriteReport:
    maker = make(source, device)
    maker.settings["regions"] = regions
    return store(maker, out, share, on_record)


def _from_records(
    kind: Callable[..., StreamMaker], arguments: tuple[object, ...], source: ShardSet, device: torch.device
) -> StreamMaker:
    return kind(source, *arguments)


def _from_frames(
    build: Callable[[], FrameNetwork],
    stream: str,
    batch_frames: int | None,
    workers: int,
    decoder: str,
    deadline: float,
    precision: Precision | None,
    source: ShardSet,
    device: torch.device,
) -> StreamMaker:
    with seeded(0):  # So that random weights, if asked for, are the same for every split.
        network = build()
    warn_if_coarse(source, network.extractor)
    return FromFrames(source, stream, network, device, batch_frames, workers, decoder, deadline, precision)


def _frame_network(
    kind: StreamKind,
    name: str | OwnBackbone,
    weights: str | None,
    rate: float,
    size: int | None,
    window: int | None,
    regions: int | None,
) -> FrameNetwork:
    if isinstance(name, OwnBackbone):
        return build_own_backbone(name, weights, rate=rate, size=size, window=window)
    if kind == "regions":
        return build_detector(name, weights, rate=rate, size=size, regions=regions)
    if kind == "dense_captions":
        return Captioner(weights, rate=rate, size=size, regions=regions)
    if is_random_unasked(name, weights):
        raise UserError("tiny has no published weights; give --weights a file, or `random` if you mean that")
    return build_backbone(name, weights, rate=rate, size=size, window=window)


def _check_flags(backbone: str, taken: tuple[str, ...], given: dict[str, object]) -> None:
    if "+" in backbone and (others := [part for part in backbone.split("+") if part in _OTHERS]):
        raise UserError(f"only features are concatenated; extract {others[0]} in a command of its own")
    for flag, value in given.items():
        if value is not None and flag not in taken:
            raise UserError(f"--backbone {backbone} takes no --{flag}; its flags are --{', --'.join(taken)}")
        if isinstance(value, int | float) and not 0 < value < math.inf:
            raise UserError(f"--{flag} is {value}; it must be above zero")


def _check_stream_name(stream: str, kind: StreamKind, source: ShardSet) -> None:
    if not re.fullmatch(r"[a-z0-9_]+", stream):
        raise UserError(f"the stream name {stream!r} may hold only lower-case letters, digits and underscores")
    if stream in (AUTO, "none") or (stream == TINY and kind != "features"):
        raise UserError(f"the stream name {stream!r} has a meaning of its own in recipes; choose another --stream")
    if stream in source.streams and (held := source.streams[stream].kind) != kind:
        raise UserError(f"{source.location} has {held} named {stream}, which this would hide; choose another --stream")


def _path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path)
