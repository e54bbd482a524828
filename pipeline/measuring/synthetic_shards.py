"""Shards shaped like HowTo100M's, with every stream that a recipe reads, for measuring without a dataset."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from datamodules.core.record import Caption, Record
from datamodules.shards.format.manifest import NO_WEIGHTS, Extractor, Manifest, VideoSummary, stream_name_for
from datamodules.shards.format.writer import encode_features, encode_texts, write_shard
from pipeline.backbones import build_backbone
from pipeline.backbones.catalogue import RANDOM
from pipeline.config.schema import Recipe
from pipeline.models.common.registry import find_architecture
from pipeline.streams.choosing import AUTO, TINY

VERBS = ("add", "chop", "cut", "mix", "pour", "put", "stir", "take", "turn", "wash")
WORDS = (
    *VERBS,
    *("a", "and", "it", "just", "now", "of", "so", "the", "then", "this", "to", "we", "will", "you"),
    *("bowl", "butter", "garlic", "heat", "little", "minutes", "oil", "onion", "pan", "salt", "water"),
)
NARRATED_SECONDS, CAPTION_SECONDS, WORDS_A_SECOND = 400, 3.6, 2.6
_VIDEO_SECONDS, _SAMPLE_RATE = 20, 48_000
_REGIONS, _REGION_WIDTH, _REGION_CLASSES, _REGION_RATE = 36, 2048, 1601, 0.02
_DENSE_CAPTION_SECONDS, _DENSE_CAPTIONS = 2, 5


def write_synthetic_shards(
    recipe: Recipe, folder: Path, records: int = 32, with_video: bool | None = None, words: Sequence[str] = WORDS
) -> Path:
    """Noise for features and a panning texture for video, under narration at the pace of speech.

    All records share their arrays and video, which lasts only 20 seconds so that it is quick to encode.
    """
    rng, video = np.random.default_rng(0), recipe.video
    on_frames = find_architecture(recipe.architecture).reads_pixels or video.features == "none" or video.train_backbone
    sides = {kind: getattr(recipe.data, kind, "none") for kind in ("regions", "actions", "dense_captions")}
    with_video = (on_frames or TINY in sides.values()) if with_video is None else with_video
    seconds = _VIDEO_SECONDS if with_video else NARRATED_SECONDS
    streams, members, summary = {}, {}, None
    if with_video:
        members["mp4"], summary = _video(recipe, folder, rng)
    if not on_frames:
        width = video.feature_width or build_backbone(video.backbone, RANDOM).extractor.width
        name = "synthetic" if video.features == AUTO else stream_name_for(video.features)
        named = "synthetic" if video.features == AUTO else video.features
        streams[name] = Extractor(named, NO_WEIGHTS, width, video.rate, video.size, video.window)
        members[f"{name}.npy"] = encode_features(rng.standard_normal((round(seconds * video.rate), width), np.float32))
    for kind, asked in sides.items():
        if asked not in (TINY, "none"):
            name = kind if asked == AUTO else asked
            streams[name], extension, content = _side_stream(recipe, kind, seconds, rng)
            members[f"{name}.{extension}"] = content
    synthetic = (
        (Record(f"v{n}", tuple(narration(seconds, rng, words)), duration=seconds), members) for n in range(records)
    )
    Manifest([write_shard(folder / "shard-000000.tar", synthetic)], summary, streams).write(folder)
    return folder


def narration(seconds: float, rng: np.random.Generator, words: Sequence[str] = WORDS) -> Iterator[Caption]:
    """The words come with Zipf's frequencies."""
    start = 0.0
    while start < seconds - 1:
        end = min(seconds, round(start + max(1, rng.normal(CAPTION_SECONDS, 1)), 2))
        ranks = (len(words) + 1) ** rng.random(max(1, round((end - start) * rng.normal(WORDS_A_SECOND, 0.6))))
        yield Caption(" ".join(words[int(rank) - 1] for rank in ranks), start, end)
        start = end


def _video(recipe: Recipe, folder: Path, rng: np.random.Generator) -> tuple[bytes, VideoSummary]:
    from PIL import Image

    from datamodules.media import transcode, write_video

    encoding = recipe.video.encoding()
    height, width = encoding.short_side, encoding.short_side * 4 // 3 // 2 * 2
    texture = Image.fromarray(rng.integers(256, size=(12, 32, 3), dtype=np.uint8)).resize((2 * width, height))
    lefts = np.linspace(0, width, round(_VIDEO_SECONDS * encoding.fps)).astype(int)
    frames = np.stack([np.asarray(texture)[:, left : left + width] for left in lefts])
    sound = 0.1 * rng.standard_normal(_VIDEO_SECONDS * _SAMPLE_RATE, np.float32)
    write_video(folder / "source.mp4", frames, encoding.fps, sound, _SAMPLE_RATE)
    transcode(folder / "source.mp4", folder / "prepared.mp4", encoding)
    return (folder / "prepared.mp4").read_bytes(), VideoSummary(height, encoding.fps, 1, True)


def _side_stream(recipe: Recipe, kind: str, seconds: int, rng: np.random.Generator) -> tuple[Extractor, str, bytes]:
    if kind == "regions":
        width = recipe.model.region_feature_width or _REGION_WIDTH
        classes = recipe.model.region_classes or _REGION_CLASSES
        extractor = Extractor("synthetic", NO_WEIGHTS, width, _REGION_RATE, kind="regions", classes=classes)
        rows = max(1, round(seconds * _REGION_RATE))
        return extractor, "npy", encode_features(rng.random((rows, _REGIONS, extractor.stored_width), np.float32))
    if kind == "actions":
        texts = [Caption(str(rng.choice(VERBS)), line.start, line.end) for line in narration(seconds, rng)]
        extractor = Extractor("synthetic", NO_WEIGHTS, 0, kind="actions", classes=len(VERBS))
    else:
        starts = np.arange(0, seconds, _DENSE_CAPTION_SECONDS).repeat(_DENSE_CAPTIONS).tolist()
        texts = [Caption(" ".join(rng.choice(WORDS, 5)), start, start + _DENSE_CAPTION_SECONDS) for start in starts]
        extractor = Extractor("synthetic", NO_WEIGHTS, 0, kind="dense_captions")
    return extractor, "json", encode_texts(texts, seconds)
