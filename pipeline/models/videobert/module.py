"""VideoBERT's LightningModule."""

from typing import Any

from datamodules.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.config.recipe import Recipe
from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.videobert.batch import VideoBERTBuilder
from pipeline.models.videobert.config import VideoBERTConfig, VideoBERTData
from pipeline.models.videobert.network import VideoBERT
from pipeline.models.videobert.transfer import VideoBERTTransfer
from pipeline.models.videobert.vocabulary import fit_tree, load_tree
from pipeline.training.module import PretrainingModule
from pipeline.video_input import features_for_new_model


class VideoBERTModule(PretrainingModule):
    network_class = VideoBERT
    config_class = VideoBERTConfig
    data_class = VideoBERTData
    builder_class = VideoBERTBuilder
    transfer_class = VideoBERTTransfer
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
