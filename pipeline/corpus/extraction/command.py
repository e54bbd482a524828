"""What `extract` is asked for, checked before any work, and which maker serves it."""

import logging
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
from datamodules.workers.parallel import DEFAULT_DEADLINE_SECONDS, available_cores, require_deadline
from pipeline.backbones import OwnBackbone, build_backbone
from pipeline.backbones.captioner import Captioner
from pipeline.backbones.catalogue import build_own_backbone, is_random_unasked
from pipeline.backbones.detectors import DETECTORS, build_detector
from pipeline.core.devices import pick_device, seeded
from pipeline.corpus.extraction.from_frames import FrameNetwork, FromFrames
from pipeline.corpus.extraction.from_records import CaptionFile, Detections, Verbs
from pipeline.corpus.extraction.processes import can_be_sent, in_processes
from pipeline.corpus.extraction.storing import StreamMaker, store
from pipeline.models.common.video_input import warn_if_coarse
from pipeline.streams.choosing import AUTO, TINY

log = logging.getLogger("vidlang")

_MOST_WORKERS_A_GPU = 8
_FRAME_FLAGS = ("rate", "size", "batch_frames")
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
    _check_flags(name, flags, {**numbers, **names, "from_stream": from_stream})
    source, out = ShardSet(shards), Path(out)
    if source.video is None and "size" in flags:
        raise UserError(f"{source.location} holds no video; extract from the shards that `vidlang prepare` wrote")
    if len(source.folders) > 1:
        raise UserError(f"{source.location} names {len(source.folders)} folders; extract from each into its own")
    stream = stream or stream_name_for(name)
    _check_stream_name(stream, kind, source)
    shard_count = len(share.of([entry.name for _, entry in source.shards]))
    targets = _targets(device, devices, shard_count, backbone, runs_network="size" in flags)
    make_writable_folder(out)

    make: Callable[[ShardSet, torch.device], StreamMaker]
    if backbone == "verbs":
        make = partial(_from_records, Verbs, (stream, _path(verbs)))
    elif backbone == "caption_file":
        make = partial(_from_records, CaptionFile, (stream, _path(annotations), format, _path(videos)))
    elif backbone == "detections":
        make = partial(_from_records, Detections, (stream, from_stream, regions))
    else:
        if workers is None:
            cores = available_cores() // max(len(targets), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
            workers = max(1, min(_MOST_WORKERS_A_GPU, cores)) if targets[0].type == "cuda" else 1
        build = partial(_frame_network, kind, backbone, weights, rate or 1.0, size, window, regions)
        make = partial(_from_frames, build, stream, batch_frames, workers, decoder, decode_deadline)
    work = partial(_store_share, make, regions, out)
    if len(targets) == 1:
        return work(source, targets[0], share, None)
    return in_processes(work, source, out, share, targets)


def _store_share(
    make: Callable[[ShardSet, torch.device], StreamMaker],
    regions: int | None,
    out: Path,
    source: ShardSet,
    device: torch.device,
    share: Share,
    on_record: Callable[[], None] | None,
) -> WriteReport:
    # Libraries put their workspaces on the current GPU, which would be the first one for every process.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        maker = make(source, device)
        maker.settings["regions"] = regions
        return store(maker, out, share, on_record)


def _targets(
    device: str, devices: int | None, shards: int, backbone: str | OwnBackbone, runs_network: bool
) -> list[torch.device]:
    """The device of each process."""
    if devices is not None and devices < 1:
        raise UserError(f"--devices is {devices}; it must be above zero")
    first = pick_device(device)
    gpus = torch.cuda.device_count() if first.type == "cuda" and runs_network else 0
    if "LOCAL_RANK" in os.environ:
        if devices not in (None, 1, started := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
            raise UserError(f"--devices is {devices} and the launcher started {started} on this host; make them agree")
        # A scheduler may show each task only its own GPU.
        return [torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")]
    if gpus and (devices or 0) > gpus:
        raise UserError(f"--devices is {devices} and this host shows {gpus} GPUs; use --devices {gpus}")
    count = devices or gpus or 1
    if count > 1 and not can_be_sent(backbone):
        reason = "other processes cannot import this backbone's `build`; define it at the top of a module"
        if devices:
            raise UserError(f"{reason}, or use devices=1")
        log.warning(f"using one of the {gpus} GPUs, as {reason}")
        count = 1
    if count > shards > 0:
        log.warning(f"a process takes whole shards, and this host has {shards} for its {count} devices")
    count = max(1, min(count, shards))
    return [torch.device("cuda", index) if gpus else torch.device("cpu") for index in range(count)]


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
    source: ShardSet,
    device: torch.device,
) -> StreamMaker:
    with seeded(0):  # So that random weights, if asked for, are the same for every split.
        network = build()
    warn_if_coarse(source, network.extractor)
    return FromFrames(source, stream, network, device, batch_frames, workers, decoder, deadline)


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
