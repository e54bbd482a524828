"""What ClipBERT is made of, and what it needs of a recipe and its shards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from datamodules.batches.clip_readers import ClipReader
from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.backbones import build_backbone
from pipeline.backbones.catalogue import RANDOM
from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.clipbert.authors import convert_checkpoint
from pipeline.models.clipbert.batch import ClipBERTCollator
from pipeline.models.clipbert.config import ClipBERTConfig, ClipBERTData
from pipeline.models.clipbert.downstream import ClipBERTDownstream
from pipeline.models.clipbert.network import ClipBERT
from pipeline.models.clipbert.reader import SparseReader
from pipeline.models.common.architecture import Architecture

if TYPE_CHECKING:
    from pipeline.config.schema import Recipe
    from pipeline.models.common.architecture import InputSpec


class ClipBERTArchitecture(Architecture):
    network_class = ClipBERT
    config_class = ClipBERTConfig
    data_class = ClipBERTData
    collator_class = ClipBERTCollator
    downstream_class = ClipBERTDownstream
    objectives = ("mlm", "match")
    reads_pixels = True
    has_frame_states = False
    convert_checkpoint = staticmethod(convert_checkpoint)

    @staticmethod
    def initialise(network: ClipBERT, recipe: Recipe, shards: ShardSet) -> None:
        model: ClipBERTConfig = recipe.model
        if model.cnn == "tiny":
            return
        if recipe.video.weights == RANDOM:
            if model.frozen_stages:
                raise UserError("a random ResNet has no stage worth freezing; add --model.frozen_stages 0")
            return
        if model.cnn_style != "timm":
            raise UserError(
                "a Detectron2-style ResNet takes its weights from the authors' checkpoint; give --init the result of "
                "`vidlang import clipbert`, or start from timm's weights with --model.cnn_style timm"
            )
        network.cnn.load_timm(build_backbone(model.cnn, recipe.video.weights).network.state_dict())

    @staticmethod
    def fetch(recipe: Recipe) -> list[str]:
        model: ClipBERTConfig = recipe.model
        if model.cnn == "tiny" or model.cnn_style != "timm" or recipe.video.weights is not None:
            return []
        return [build_backbone(model.cnn).extractor.weights]

    @staticmethod
    def clip_reader(spec: InputSpec, shards: ShardSet, video: ClipReader) -> SparseReader:
        return SparseReader(spec.video)

    @staticmethod
    def check_lengths(model: ClipBERTConfig, data: ClipBERTData, video: VideoConfig) -> None:
        require_at_most("data.max_tokens", data.max_tokens, "model.text_positions", model.text_positions)
        cell, most_cells = 2 * model.cnn_stride, min(model.grid_rows, model.grid_columns)
        if not 1 <= (side := model.grid_side(video.size)) <= most_cells:
            raise UserError(
                f"video.size {video.size} gives a grid {side} cells wide, and model.grid_rows and model.grid_columns "
                f"allow 1 to {most_cells}; use a --video.size from {cell} to {cell * most_cells}"
            )
