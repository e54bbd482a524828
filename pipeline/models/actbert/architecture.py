"""What ActBERT is made of, and what it needs of a recipe and its shards."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from datamodules.batches.clip_readers import ClipReader, FeatureReader, FrameReader
from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.shardset import ShardSet
from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.actbert.batch import ActBERTCollator
from pipeline.models.actbert.config import ActBERTConfig, ActBERTData
from pipeline.models.actbert.downstream import ActBERTDownstream
from pipeline.models.actbert.network import ActBERT
from pipeline.models.actbert.reader import RegionClipReader, open_actions
from pipeline.models.common.architecture import Architecture
from pipeline.models.common.side_streams import require_same_in_every_stage, some_texts
from pipeline.streams.regions import open_regions

if TYPE_CHECKING:
    from pipeline.config.schema import Recipe
    from pipeline.models.common.architecture import InputSpec

log = logging.getLogger("vidlang")

_COUNTED_RECORDS = 2000


class ActBERTArchitecture(Architecture):
    network_class = ActBERT
    config_class = ActBERTConfig
    data_class = ActBERTData
    collator_class = ActBERTCollator
    downstream_class = ActBERTDownstream
    objectives = ("mlm", "mam", "mom", "match")

    @staticmethod
    def complete_config(recipe: Recipe, shards: ShardSet) -> ActBERTConfig:
        model, extractor = recipe.model, open_regions(shards, recipe.data.regions).extractor
        for key, found in _region_keys(extractor).items():
            if getattr(model, key) not in (None, found):
                raise UserError(
                    f"model.{key} is {getattr(model, key)}, and the regions of {shards.location} come from {extractor} "
                    f"with {extractor.classes} classes; use --model.{key} {found}, or add the regions that it "
                    "expects with `vidlang extract SHARDS --backbone DETECTOR --out DIR`"
                )
        if model.verbs is None and _labels_actions(recipe):
            counts = Counter(some_texts(open_actions(shards, recipe.data.actions), shards, _COUNTED_RECORDS))
            model = replace(model, verbs=sorted(counts, key=lambda verb: (-counts[verb], verb))[: model.action_classes])
            if not counts:
                log.warning(f"found no verbs in {shards.location}, so mam has nothing to predict and stays at zero")
        return replace(model, **_region_keys(extractor))

    @staticmethod
    def clip_reader(spec: InputSpec, shards: ShardSet, video: ClipReader) -> RegionClipReader:
        assert isinstance(video, FeatureReader | FrameReader)
        model, regions = spec.model, open_regions(shards, spec.data.regions)
        found = regions.extractor
        expected = Extractor(model.region_extractor, model.region_extractor_weights, model.region_feature_width)
        fits = (found.width, found.classes) == (expected.width, model.region_classes)
        if not (fits and (found.matches(expected) or spec.video.allow_other_extractor)):
            regardless = ", or go on regardless with --video.allow_other_extractor true" if fits else ""
            raise UserError(
                f"the model expects regions from {expected} with {model.region_classes} classes, and those of "
                f"{shards.location} come from {found} with {found.classes}. Use that detector's "
                f"(`vidlang extract SHARDS --backbone {expected.name} --out DIR`){regardless}"
            )
        return RegionClipReader(video, regions, shards, spec.data)

    @staticmethod
    def check_shards(recipe: Recipe, shards: ShardSet) -> None:
        require_same_in_every_stage(recipe, "regions", "actions")
        if _labels_actions(recipe):
            open_actions(shards, recipe.data.actions)

    @staticmethod
    def check_lengths(model: ActBERTConfig, data: ActBERTData, video: VideoConfig) -> None:
        require_at_most("data.max_tokens", data.max_tokens, "model.text_positions", model.text_positions)
        if model.action_positions:
            require_at_most("video.max_frames", video.max_frames, "model.action_positions", model.action_positions)


def _region_keys(extractor: Extractor) -> dict[str, Any]:
    return {
        "region_feature_width": extractor.width,
        "region_classes": extractor.classes,
        "region_extractor": extractor.name,
        "region_extractor_weights": extractor.weights,
    }


def _labels_actions(recipe: Recipe) -> bool:
    return any("mam" in stage.weights for stage in recipe.stages.values())
