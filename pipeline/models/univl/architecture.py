"""What UniVL is made of, and what it needs of a recipe and its shards."""

from datamodules.core.errors import UserError
from pipeline.config.sections import VideoConfig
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
        if data.max_tokens > most_tokens:
            raise UserError(
                f"data.max_tokens {data.max_tokens} is more than model.text_positions and model.cross_video_offset "
                f"allow; raise those, or use --data.max_tokens {most_tokens}"
            )
        most_frames = min(model.video_positions, model.cross_positions - model.cross_video_offset)
        if video.max_frames > most_frames:
            raise UserError(
                f"video.max_frames {video.max_frames} is more than model.video_positions and model.cross_positions "
                f"allow; raise those, or use --video.max_frames {most_frames}"
            )
