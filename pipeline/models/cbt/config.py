"""The `model` and `data` sections of a CBT recipe."""

from dataclasses import dataclass

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig
from pipeline.config.sections import require_at_least, require_shares


@dataclass(frozen=True)
class CBTConfig(ModelConfig):
    text_layers: int = 12
    video_layers: int = 2
    cross_layers: int = 1
    video_heads: int = 4
    """Of the visual and the cross-modal transformer. `heads` are the text encoder's."""
    text_positions: int = 512
    video_positions: int = 48

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", text_layers=1, video_layers=1, cross_layers=1, video_heads=1)
        if self.width % self.video_heads:
            raise UserError(f"model.width {self.width} must be a multiple of model.video_heads {self.video_heads}")


@dataclass(frozen=True)
class CBTData:
    max_tokens: int = 128
    min_clip_seconds: float = 72.0
    """A caption absorbs its neighbours until it lasts this long. So long is the clip of a video without captions."""
    frame_mask_rate: float = 0.125

    def __post_init__(self) -> None:
        require_at_least(self, "data.", max_tokens=3, min_clip_seconds=0)
        require_shares(self, "data.")
