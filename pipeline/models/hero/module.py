"""HERO's LightningModule."""

from datamodules.errors import UserError
from pipeline.config.sections import VideoConfig
from pipeline.models.hero.authors import convert_checkpoint
from pipeline.models.hero.batch import HEROBuilder
from pipeline.models.hero.config import HEROConfig, HEROData
from pipeline.models.hero.network import HERO
from pipeline.models.hero.transfer import HEROTransfer
from pipeline.training.module import PretrainingModule


class HEROModule(PretrainingModule):
    network_class = HERO
    config_class = HEROConfig
    data_class = HEROData
    builder_class = HEROBuilder
    transfer_class = HEROTransfer
    objectives = ("mlm", "mfm_nce", "mfm_regression", "fom", "span", "hinge")
    contrastive = ("hinge",)
    convert_checkpoint = staticmethod(convert_checkpoint)

    @staticmethod
    def check_lengths(model: HEROConfig, data: HEROData, video: VideoConfig) -> None:
        if data.max_tokens > model.most_tokens:
            raise UserError(
                f"data.max_tokens {data.max_tokens} is more than model.text_positions and model.query_positions "
                f"allow; raise those, or use --data.max_tokens {model.most_tokens}"
            )
        if video.max_frames > model.most_frames:
            raise UserError(
                f"video.max_frames {video.max_frames} is more than model.subtitle_frame_positions, "
                "model.temporal_positions and model.order_classes allow; "
                f"raise those, or use --video.max_frames {model.most_frames}"
            )
