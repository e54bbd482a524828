"""What UniVL is made of, and what it needs of a recipe and its shards."""

from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.common.architecture import Architecture
from pipeline.models.univl.authors import convert_checkpoint
from pipeline.models.univl.batch import UniVLCollator
from pipeline.models.univl.config import UniVLConfig, UniVLData
from pipeline.models.univl.downstream import UniVLDownstream
from pipeline.models.univl.network import UniVL


class UniVLArchitecture(Architecture):
    network_class = UniVL
    config_class = UniVLConfig
    data_class = UniVLData
    collator_class = UniVLCollator
    downstream_class = UniVLDownstream
    objectives = ("mil_nce", "mlm", "mfm_nce", "lr", "align")
    contrastive = ("mil_nce",)
    convert_checkpoint = staticmethod(convert_checkpoint)

    @staticmethod
    def check_lengths(model: UniVLConfig, data: UniVLData, video: VideoConfig) -> None:
        most_tokens = min(model.text_positions, model.cross_video_offset)
        require_at_most(
            "data.max_tokens", data.max_tokens, "model.text_positions and model.cross_video_offset", most_tokens
        )
        most_frames = min(model.video_positions, model.cross_positions - model.cross_video_offset)
        require_at_most(
            "video.max_frames", video.max_frames, "model.video_positions and model.cross_positions", most_frames
        )
