"""What the dual encoder is made of."""

from pipeline.config.sections import VideoConfig, require_at_most
from pipeline.models.common.architecture import Architecture
from pipeline.models.dual_encoder.config import DualEncoderConfig, DualEncoderData
from pipeline.models.dual_encoder.downstream import DualEncoderDownstream
from pipeline.models.dual_encoder.network import PlainDualEncoder


class DualEncoderArchitecture(Architecture):
    network_class = PlainDualEncoder
    config_class = DualEncoderConfig
    data_class = DualEncoderData
    downstream_class = DualEncoderDownstream
    objectives = ()

    @staticmethod
    def check_lengths(model: DualEncoderConfig, data: DualEncoderData, video: VideoConfig) -> None:
        require_at_most("data.max_tokens", data.max_tokens, "model.text_positions", model.text_positions)
