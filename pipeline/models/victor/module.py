"""VICTOR's LightningModule."""

from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.victor.batch import VICTORBuilder
from pipeline.models.victor.config import VICTORConfig, VICTORData
from pipeline.models.victor.network import VICTOR
from pipeline.models.victor.transfer import VICTORTransfer
from pipeline.training.module import PretrainingModule


class VICTORModule(PretrainingModule):
    network_class = VICTOR
    config_class = VICTORConfig
    data_class = VICTORData
    builder_class = VICTORBuilder
    transfer_class = VICTORTransfer
    objectives = ("mlm", "lr", "som", "fom", "dual_vsa", "intra_mfm", "inter_mfm")

    @staticmethod
    def check_lengths(model: VICTORConfig, data: VICTORData, video: VideoConfig) -> None:
        require_at_most("data.max_tokens", data.max_tokens, "model.text_positions", model.text_positions)
        require_at_most("video.max_frames", video.max_frames, "model.frame_slots", model.frame_slots)
        require_at_most("model.frame_slots", model.frame_slots, "model.text_positions", model.text_positions)
