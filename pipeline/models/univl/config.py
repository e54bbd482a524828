"""The `model` and `data` sections of a UniVL recipe. The defaults are the paper's."""

from dataclasses import dataclass

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig
from pipeline.config.sections import require_shares


@dataclass(frozen=True)
class UniVLConfig(ModelConfig):
    text_layers: int = 12
    video_layers: int = 6
    cross_layers: int = 2
    decoder_layers: int = 3
    text_positions: int = 512
    video_positions: int = 512
    cross_positions: int = 1024
    cross_video_offset: int = 48
    """The cross encoder's position for the first frame: in the authors' code, the padded length of the text."""
    temperature: float | None = None
    """None scores pairs by the dot product, as in the paper. A number scores them by the cosine over it."""
    cross_from_text: bool = False
    """Whether the cross encoder starts from the text encoder's last layers, and not at random as in the paper."""

    fine_tuning_keys = ("cross_video_offset", "temperature")

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.text_layers, self.video_layers, self.cross_layers, self.decoder_layers) < 1:
            raise UserError("each of UniVL's four transformers needs at least 1 layer; check the model.*_layers keys")
        if self.temperature is not None and self.temperature <= 0:
            raise UserError("model.temperature must be above zero, or null")


@dataclass(frozen=True)
class UniVLData:
    bag_size: int = 3
    """Neighbouring clip and caption pairs sampled from each record."""
    min_clip_seconds: float = 5.0
    """A shorter caption absorbs its neighbours."""
    max_tokens: int = 48
    word_mask_rate: float = 0.15
    frame_mask_rate: float = 0.15
    text_deletion_rate: float = 0.0
    """The share of bags whose text the encoders do not get. The decoder still has to write it."""

    def __post_init__(self) -> None:
        if self.bag_size < 1 or self.max_tokens < 3:
            raise UserError("data.bag_size must be at least 1 and data.max_tokens at least 3")
        require_shares(self, "data.")
