"""What VideoBERT is made of, and what it needs of a recipe and its shards."""

from typing import Any

from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.config.schema import Recipe
from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.common.architecture import Architecture
from pipeline.models.common.video_input import features_for_new_model
from pipeline.models.videobert.batch import VideoBERTCollator
from pipeline.models.videobert.config import VideoBERTConfig, VideoBERTData
from pipeline.models.videobert.downstream import VideoBERTDownstream
from pipeline.models.videobert.network import VideoBERT
from pipeline.models.videobert.visual_words import fit_tree, load_tree


class VideoBERTArchitecture(Architecture):
    network_class = VideoBERT
    config_class = VideoBERTConfig
    data_class = VideoBERTData
    collator_class = VideoBERTCollator
    downstream_class = VideoBERTDownstream
    objectives = ("mlm", "mfm_ce", "match")

    @staticmethod
    def check_lengths(model: VideoBERTConfig, data: VideoBERTData, video: VideoConfig) -> None:
        longest = data.max_tokens + video.max_frames + 1
        require_at_most("data.max_tokens + video.max_frames + 1", longest, "model.text_positions", model.text_positions)
        if video.train_backbone:
            raise UserError("no gradient passes through VideoBERT's visual words; use --video.train_backbone false")

    @staticmethod
    def initialise(network: Any, recipe: Recipe, shards: ShardSet) -> None:
        if path := recipe.model.visual_vocabulary:
            load_tree(network.memory, path, features_for_new_model(recipe.video, shards) or network.backbone.extractor)
        else:
            fit_tree(network.memory, recipe, shards, network.backbone)
        network.start_from_centroids()
