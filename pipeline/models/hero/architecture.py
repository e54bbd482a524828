"""What HERO is made of, and what it needs of a recipe and its shards."""

from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.common.architecture import Architecture
from pipeline.models.hero.authors import convert_checkpoint
from pipeline.models.hero.batch import HEROCollator
from pipeline.models.hero.config import HEROConfig, HEROData
from pipeline.models.hero.downstream import HERODownstream
from pipeline.models.hero.network import HERO


class HEROArchitecture(Architecture):
    network_class = HERO
    config_class = HEROConfig
    data_class = HEROData
    collator_class = HEROCollator
    downstream_class = HERODownstream
    objectives = ("mlm", "mfm_nce", "mfm_regression", "fom", "span", "hinge")
    contrastive = ("hinge",)
    convert_checkpoint = staticmethod(convert_checkpoint)

    @staticmethod
    def check_lengths(model: HEROConfig, data: HEROData, video: VideoConfig) -> None:
        require_at_most(
            "data.max_tokens", data.max_tokens, "model.text_positions and model.query_positions", model.most_tokens
        )
        frame_keys = "model.subtitle_frame_positions, model.temporal_positions and model.order_classes"
        require_at_most("video.max_frames", video.max_frames, frame_keys, model.most_frames)
