"""Matching what a model expects of video with what shards hold: stored features, or frames for a backbone."""

import logging
import os
from dataclasses import replace

from datamodules.batches.clip_readers import ClipReader, FeatureReader, FrameReader, RowGrid, SoundReader
from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import NO_WEIGHTS, Extractor
from datamodules.shards.shardset import ShardSet
from pipeline.backbones import rebuild_backbone
from pipeline.backbones.catalogue import needs_file
from pipeline.backbones.s3d_howto100m import FILE_NAME
from pipeline.config.sections import VideoConfig
from pipeline.core.weights import named_tensors
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.saved_model import ModelSpec, SavedModel

log = logging.getLogger("vidlang")

TRAINED = "trained with the model"
"""The `weights` of a backbone that has learned, whose features therefore match no stored stream."""
AUTHORS_WEIGHTS = "authors"
"""The `weights` of the extractor that an imported model's authors used."""
PIXELS = "pixels"


def pixel_input(video: VideoConfig) -> Extractor:
    """What stands for the extractor of a network that takes frames itself."""
    return Extractor(PIXELS, NO_WEIGHTS, 3, video.rate, video.size, video.window)


def features_for_new_model(video: VideoConfig, shards: ShardSet) -> Extractor | None:
    """The extractor of the stored stream that the recipe selects, or None if its backbone is to run."""
    streams = _candidates(video, shards)
    stream = _made_by(video.backbone, streams) or next(iter(streams), None)
    if stream is None and shards.video is None:
        if not shards.streams_of("features"):
            raise UserError(f"{shards.location} has neither video nor features; put back the shards that it joins to")
        raise UserError(f"{shards.location} has no video for the backbone; use its features with --video.features auto")
    return None if stream is None else streams[stream]


def with_backbone(model: SavedModel, weights: str | os.PathLike[str] | None) -> SavedModel:
    """The model with its features' backbone, from a file that the user named. Without one, the model as it is."""
    if weights is None:
        return model
    if model.spec.has_backbone or model.spec.extractor.name == PIXELS:
        log.warning(f"the model already has all that it needs to read video, so {weights} is not used")
        return model
    return _adding_backbone(model, os.fspath(weights))


def with_backbone_if_needed(model: SavedModel, shards: ShardSet, weights: str | None = None) -> SavedModel:
    """A model that was trained on stored features, with their backbone added if these shards have only video.

    `weights` is used if the backbone needs a file. The backbone is then also added beside other extractors' features.
    """
    spec = model.spec
    if spec.has_backbone or spec.extractor.name == PIXELS or shards.video is None:
        return model
    weights = weights if needs_file(spec.extractor) else None
    streams = _candidates(spec.video, shards, spec.extractor).values()
    if weights and not spec.video.allow_other_extractor:
        return model if any(map(spec.extractor.matches, streams)) else _adding_backbone(model, weights)
    return model if streams else _adding_backbone(model, weights)


def _adding_backbone(model: SavedModel, file: str | None) -> SavedModel:
    try:
        backbone = rebuild_backbone(model.spec.extractor, load_weights=True, weights=file)
    except UserError as error:
        raise UserError(f"the model expects features from {model.spec.extractor}: {error}") from error
    weights = {f"backbone.{name}": tensor.detach() for name, tensor in named_tensors(backbone).items()}
    spec = replace(model.spec, has_backbone=True, extractor=backbone.extractor if file else model.spec.extractor)
    return SavedModel(spec, model.weights | weights, model.text)


def reading_any(model: SavedModel, shards: ShardSet, allow_other_extractor: bool = False) -> SavedModel:
    """The model, set to take whichever these shards have: its extractor's features, or video."""
    video = replace(model.spec.video, features="auto", allow_other_extractor=allow_other_extractor)
    return with_backbone_if_needed(SavedModel(replace(model.spec, video=video), model.weights, model.text), shards)


def open_reader(spec: ModelSpec, shards: ShardSet, modality: str | None = None) -> ClipReader:
    """`modality` is that of the model's own task unless it is given."""
    if (modality or (spec.task and spec.task.config.modality)) == "audio":
        if not shards.has_sound:
            raise UserError(f"the model listens, and {shards.location} has no sound; prepare files that have it")
        return SoundReader(_grid(spec.video, spec.video.rate), spec.data.sample_rate)
    return find_architecture(spec.architecture).clip_reader(spec, shards, _video_reader(spec, shards))


def source_of(reader: ClipReader) -> str:
    """What a reader reads, in words."""
    video = getattr(reader, "video", reader)
    return (
        "sound"
        if isinstance(video, SoundReader)
        else "stored features"
        if isinstance(video, FeatureReader)
        else "frames"
    )


def _video_reader(spec: ModelSpec, shards: ShardSet) -> ClipReader:
    video, expected = spec.video, spec.extractor
    if expected.name == PIXELS:
        if shards.video is None:
            raise UserError(
                f"{spec.architecture} learns from pixels, and {shards.location} has only features; "
                "give it the shards that `vidlang prepare` wrote"
            )
        warn_if_coarse(shards, pixel_input(video))
        return FrameReader(_grid(video, video.rate), video.size, video.window, video.random_crop, video.decoder)
    streams = _candidates(video, shards, expected)
    stream = next((name for name in streams if streams[name].matches(expected)), None)
    if stream is None and spec.has_backbone and shards.video is not None:
        warn_if_coarse(shards, replace(expected, rate=video.rate))
        frames = expected.size, expected.window, video.random_crop, video.decoder, expected.ends_in_black
        return FrameReader(_grid(video, video.rate), *frames, expected.framing)
    if stream is None and video.allow_other_extractor:
        stream = next((name for name in streams if streams[name].width == expected.width), None)
    if stream is None:
        raise _other_extractor(expected, shards)

    found = streams[stream]
    comparable = len(found.parts) == len(expected.parts) > 0
    for known, held in zip(expected.parts, found.parts, strict=True) if comparable else [(expected, found)]:
        if (held.size, held.window) != (known.size, known.window):
            log.warning(
                f"the model knows features of {known.window} frames at {known.size} pixels, and {shards.location} "
                f"has them of {held.window} at {held.size}; expect lower scores"
            )
    if found.rate < video.rate:
        log.warning(
            f"{shards.location} is coarser than the recipe asks: {found.rate:g} features a second, not "
            f"{video.rate:g}. Going on at that rate; for more, use `vidlang extract --rate {video.rate:g}`"
        )
    first, *beside = ((name, shards.streams[name].rate) for name in stream.split("+"))
    return FeatureReader(_grid(video, min(video.rate, found.rate)), *first, tuple(beside))


def warn_if_coarse(shards: ShardSet, extractor: Extractor) -> None:
    stored, fps = shards.video, extractor.rate * extractor.window
    if stored and (stored.short_side < extractor.size or stored.fps < 0.99 * fps):
        flag = "--for RECIPE" if extractor.kind == "features" else f"--short_side {extractor.size}"
        remedy = f" If the sources are finer, prepare them again with `{flag}`." if stored.reencoded else ""
        log.warning(
            f"{shards.location} is coarser than asked for: {stored.short_side} pixels at {stored.fps:g} fps, where "
            f"{extractor.name} takes {extractor.size} pixels at {fps:g} fps. Frames are enlarged or repeated.{remedy}"
        )


def _grid(video: VideoConfig, rate: float) -> RowGrid:
    return RowGrid(rate, video.max_frames, spread=video.long_clips == "spread")


def _candidates(video: VideoConfig, shards: ShardSet, expected: Extractor | None = None) -> dict[str, Extractor]:
    """The stored features that the recipe allows, by a stream's name or by several joined with `+`."""
    streams = shards.streams_of("features")
    if video.features == "none":
        return {}
    if video.features == "auto":
        # Streams that were extracted one by one serve a concatenated backbone too.
        if expected:
            found = [next((n for n in streams if streams[n].matches(part)), "") for part in expected.parts]
        else:
            found = [_made_by(part, streams) for part in video.backbone.split("+")]
        return streams | _side_by_side(found, streams) if found and all(found) else streams
    names = video.features.split("+")
    if not (missing := [name for name in names if name not in streams]):
        return _side_by_side(names, streams)
    if whole := {name: made_by for name, made_by in streams.items() if made_by.name == video.features}:
        return whole
    raise UserError(
        f"{shards.location} has no feature stream {missing[0]} (it has: {', '.join(streams) or 'none'}); "
        f"add it with `vidlang extract {shards.location} --backbone {missing[0] or 'NAME'} --out DIR`"
    )


def _made_by(backbone: str, streams: dict[str, Extractor]) -> str:
    """The newest stream of that backbone, or else of an extractor of that name, or an empty name."""
    exact = [name for name, extractor in streams.items() if extractor.backbone == backbone]
    return next(iter(exact or [name for name, extractor in streams.items() if extractor.name == backbone]), "")


def _side_by_side(names: list[str], streams: dict[str, Extractor]) -> dict[str, Extractor]:
    return {"+".join(names): Extractor.side_by_side([streams[name] for name in names])}


def _other_extractor(expected: Extractor, shards: ShardSet) -> UserError:
    stored = shards.streams_of("features").values()
    held = [f"features from {extractor}" for extractor in stored] + (["video"] if shards.video else [])
    if expected.weights == TRAINED:
        remedy = "Its backbone learned with it, so give it shards with video"
    elif expected.is_released_s3d:
        remedy = f"Make its features with `vidlang extract SHARDS --backbone {expected.backbone} --weights {FILE_NAME} "
        remedy += "--out DIR`"
    elif expected.weights == AUTHORS_WEIGHTS:
        remedy = "The imported weights know only their authors' features. Give it those"
    else:
        remedy = f"Use that extractor's features (`vidlang extract SHARDS --backbone {expected.backbone} --out DIR`)"
    if any(extractor.width == expected.width for extractor in stored):
        remedy += ", or go on regardless with --video.allow_other_extractor true"
    has = " and ".join(held) or "none"
    return UserError(f"the model expects features from {expected}, and {shards.location} has {has}. {remedy}")
