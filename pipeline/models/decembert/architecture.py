"""What DeCEMBERT is made of, and what it needs of a recipe and its shards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from datamodules.batches.clip_readers import ClipReader, FeatureReader, FrameReader
from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.common.architecture import Architecture
from pipeline.models.common.side_streams import require_same_in_every_stage, some_texts
from pipeline.models.decembert.batch import DeCEMBERTCollator
from pipeline.models.decembert.config import NO_STREAM, DeCEMBERTConfig, DeCEMBERTData
from pipeline.models.decembert.downstream import DeCEMBERTDownstream
from pipeline.models.decembert.network import DeCEMBERT
from pipeline.models.decembert.reader import DescribedClipReader
from pipeline.streams.texts import TextReader, open_texts

if TYPE_CHECKING:
    from pipeline.config.schema import Recipe
    from pipeline.models.common.architecture import InputSpec

_COUNTED_RECORDS = 200
"""Few, because tiny dense captions cost a decoded frame each."""


class DeCEMBERTArchitecture(Architecture):
    network_class = DeCEMBERT
    config_class = DeCEMBERTConfig
    data_class = DeCEMBERTData
    collator_class = DeCEMBERTCollator
    downstream_class = DeCEMBERTDownstream
    objectives = ("mlm", "match", "constrained_attention")

    @staticmethod
    def other_texts(recipe: Recipe, shards: ShardSet) -> list[str]:
        dense = _dense_captions(recipe.data, shards)
        return some_texts(dense, shards, _COUNTED_RECORDS) if dense else []

    @staticmethod
    def clip_reader(spec: InputSpec, shards: ShardSet, video: ClipReader) -> DescribedClipReader:
        assert isinstance(video, FeatureReader | FrameReader)
        return DescribedClipReader(video, _dense_captions(spec.data, shards), spec.data)

    @staticmethod
    def check_shards(recipe: Recipe, shards: ShardSet) -> None:
        require_same_in_every_stage(recipe, "dense_captions")

    @staticmethod
    def check_lengths(model: DeCEMBERTConfig, data: DeCEMBERTData, video: VideoConfig) -> None:
        require_at_most("video.max_frames", video.max_frames, "model.video_positions", model.video_positions)
        if (longest := video.max_frames + data.most_text_tokens) > model.text_positions:
            raise UserError(
                f"text follows the frames, and {video.max_frames} frames with {data.most_text_tokens} tokens need "
                f"model.text_positions of {longest}, not {model.text_positions}; raise that, or lower "
                "video.max_frames, data.dense_tokens, data.max_window or data.max_tokens"
            )


def _dense_captions(data: DeCEMBERTData, shards: ShardSet) -> TextReader | None:
    if data.dense_captions == NO_STREAM:
        return None
    try:
        return open_texts(shards, "dense_captions", data.dense_captions)
    except UserError as error:
        raise UserError(
            f"{error}. In training, --data.dense_captions auto takes stored ones, and {NO_STREAM} goes without"
        ) from error
