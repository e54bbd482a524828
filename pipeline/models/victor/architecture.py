"""What VICTOR is made of, and what it needs of a recipe and its shards."""

from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.common.architecture import Architecture
from pipeline.models.victor.batch import VICTORCollator
from pipeline.models.victor.config import VICTORConfig, VICTORData
from pipeline.models.victor.downstream import VICTORDownstream
from pipeline.models.victor.network import VICTOR


class VICTORArchitecture(Architecture):
    network_class = VICTOR
    config_class = VICTORConfig
    data_class = VICTORData
    collator_class = VICTORCollator
    downstream_class = VICTORDownstream
    objectives = ("mlm", "lr", "som", "fom", "dual_vsa", "intra_mfm", "inter_mfm")

    @staticmethod
    def check_lengths(model: VICTORConfig, data: VICTORData, video: VideoConfig) -> None:
        require_at_most("data.max_tokens", data.max_tokens, "model.text_positions", model.text_positions)
        require_at_most("video.max_frames", video.max_frames, "model.frame_slots", model.frame_slots)
        require_at_most("model.frame_slots", model.frame_slots, "model.text_positions", model.text_positions)
