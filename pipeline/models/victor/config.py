"""The `model` and `data` sections of a VICTOR recipe."""

from dataclasses import dataclass
from typing import Literal

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig
from pipeline.config.sections import require_at_least, require_shares


@dataclass(frozen=True)
class VICTORConfig(ModelConfig):
    text_layers: int = 12
    """Of the joint encoder, which starts from the text weights."""
    decoder_layers: int = 3
    text_positions: int = 512
    frame_slots: int = 32
    """The most frames in a clip, and so the classes of frame ordering."""
    embedding_width: int = 256
    temperature: float = 0.07
    momentum: float = 0.999
    queue_size: int = 65536
    vsa_attention: Literal["joint", "separate"] = "joint"
    """Whether the pooled states of dual-VSA have seen the other modality, as in the paper."""
    intra_head: bool = False
    """A linear map for intra-MFM, whose query must be unlike the visible frames while inter-MFM's is like them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = dict.fromkeys(("text_layers", "decoder_layers", "frame_slots", "embedding_width", "queue_size"), 1)
        require_at_least(self, "model.", **sizes, temperature=1e-4)
        if not 0 <= self.momentum <= 1:
            raise UserError(f"model.momentum is {self.momentum}; it must lie between 0 and 1")


@dataclass(frozen=True)
class VICTORData:
    max_tokens: int = 64
    min_clip_seconds: float = 5.0
    word_mask_rate: float = 0.15
    frame_mask_rate: float = 0.15
    sentence_shuffle_rate: float = 0.15
    frame_shuffle_rate: float = 0.15

    def __post_init__(self) -> None:
        require_at_least(self, "data.", max_tokens=3, min_clip_seconds=0)
        require_shares(self, "data.")
        if self.frame_mask_rate + self.frame_shuffle_rate > 1:
            raise UserError("no frame is both masked and shuffled, so those two rates may add up to 1 at most")
