"""What VLM is made of, and what it needs of a recipe and its shards."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.common.architecture import Architecture
from pipeline.models.vlm.authors import convert_checkpoint
from pipeline.models.vlm.batch import VLMCollator
from pipeline.models.vlm.config import VLMConfig, VLMData
from pipeline.models.vlm.downstream import VLMDownstream
from pipeline.models.vlm.network import VLM
from pipeline.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from pipeline.config.schema import Recipe


class VLMArchitecture(Architecture):
    network_class = VLM
    config_class = VLMConfig
    data_class = VLMData
    collator_class = VLMCollator
    downstream_class = VLMDownstream
    objectives = ("mtm",)
    convert_checkpoint = staticmethod(convert_checkpoint)

    @staticmethod
    def complete_config(recipe: Recipe, shards: ShardSet) -> VLMConfig:
        """A clip is embedded without any text, so the network itself must know the token that closes it."""
        model: VLMConfig = recipe.model
        if model.separator_id is not None:
            return model
        # Every counted vocabulary starts with the same special tokens.
        tokenizer = TextTokenizer.pretrained(model.text_weights) if model.text_weights else TextTokenizer.counted([], 0)
        return replace(model, separator_id=tokenizer.sep_id)

    @staticmethod
    def check_lengths(model: VLMConfig, data: VLMData, video: VideoConfig) -> None:
        require_at_most("video.max_frames", video.max_frames, "model.frame_slots", model.frame_slots)
        if (needed := model.frame_slots + 1 + data.max_tokens) > model.text_positions:
            raise UserError(
                f"model.frame_slots, their [SEP] and data.max_tokens take {needed} positions, and "
                f"model.text_positions is {model.text_positions}; raise that, or lower one of the others"
            )
