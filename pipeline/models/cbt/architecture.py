"""What CBT is made of, and what it needs of a recipe and its shards."""

from typing import Any

import torch

from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.backbones.catalogue import RANDOM
from pipeline.config.schema import Recipe
from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.cbt.batch import CBTCollator
from pipeline.models.cbt.config import CBTConfig, CBTData
from pipeline.models.cbt.downstream import CBTDownstream
from pipeline.models.cbt.network import CBT
from pipeline.models.common.architecture import Architecture
from pipeline.models.common.sampling import sample_rows
from pipeline.models.common.video_input import features_for_new_model

_CALIBRATION_ROWS = 16


class CBTArchitecture(Architecture):
    network_class = CBT
    config_class = CBTConfig
    data_class = CBTData
    collator_class = CBTCollator
    downstream_class = CBTDownstream
    objectives = ("rotation", "mfm_nce", "align")

    @staticmethod
    def check_lengths(model: CBTConfig, data: CBTData, video: VideoConfig) -> None:
        require_at_most("data.max_tokens", data.max_tokens, "model.text_positions", model.text_positions)
        require_at_most("video.max_frames", video.max_frames, "model.video_positions", model.video_positions)

    @staticmethod
    def check_shards(recipe: Recipe, shards: ShardSet) -> None:
        if any("rotation" in recipe.stages[stage].weights for stage in recipe.stage_steps()) and (
            not recipe.video.train_backbone or features_for_new_model(recipe.video, shards)
        ):
            raise UserError(
                "rotation trains the backbone on frames; give it video shards, with --video.features none and "
                "--video.train_backbone true"
            )

    @staticmethod
    def initialise(network: Any, recipe: Recipe, shards: ShardSet) -> None:
        """A backbone's batch norms never use batch statistics, so a random one takes them from the shards once."""
        backbone = network.backbone
        if backbone is None or recipe.video.weights != RANDOM:
            return
        for norm in backbone.modules():
            if isinstance(norm, torch.nn.BatchNorm2d | torch.nn.BatchNorm3d):
                norm.train().momentum = 1.0
        with torch.no_grad():
            backbone(torch.cat(list(sample_rows(recipe, shards, backbone, _CALIBRATION_ROWS))))
        backbone.eval()
