"""The `model` and `data` sections of a HERO recipe. The defaults are the paper's."""

from __future__ import annotations

from dataclasses import dataclass, replace

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig
from pipeline.config.sections import require_at_least, require_shares


@dataclass(frozen=True)
class HEROConfig(ModelConfig):
    text_layers: int = 6
    """Of the cross-modal encoder, which starts from the text weights."""
    temporal_layers: int = 3
    text_positions: int = 512
    subtitle_frame_positions: int = 100
    temporal_positions: int = 514
    query_positions: int = 514
    order_classes: int = 100
    outer_norm_eps: float = 1e-5
    """Of every norm outside the attention and feed-forward sub-layers, which have `norm_eps`."""
    span_kernel: int = 5
    margin: float = 0.1
    hard_negatives_from_step: int | None = 20000
    """None never weights the negatives."""
    hard_negatives: int = 20
    hard_negative_weight: float = 10.0
    easy_negative_weight: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", text_layers=1, temporal_layers=1, order_classes=1, span_kernel=1)
        require_at_least(self, "model.", text_positions=1, subtitle_frame_positions=1, temporal_positions=1)
        require_at_least(self, "model.", query_positions=1, outer_norm_eps=0, margin=0, hard_negatives=1)
        require_at_least(self, "model.", hard_negatives_from_step=0, hard_negative_weight=0, easy_negative_weight=0)
        if self.span_kernel % 2 == 0:
            raise UserError(f"model.span_kernel is {self.span_kernel}; it must be odd, to centre on a frame")

    @property
    def outer(self) -> HEROConfig:
        """The config for embeddings and heads."""
        return replace(self, norm_eps=self.outer_norm_eps)

    @property
    def most_frames(self) -> int:
        """One subtitle may own a whole clip, so its position table bounds the clip too."""
        return min(self.subtitle_frame_positions, self.temporal_positions, self.order_classes)

    @property
    def most_tokens(self) -> int:
        return min(self.text_positions, self.query_positions)


@dataclass(frozen=True)
class HEROData:
    clip_seconds: float = 150.0
    """The longest stretch of a video with timed captions that makes one sample."""
    max_tokens: int = 62
    """Of one subtitle or query: its words, and two for the special tokens."""
    queries: int = 5
    word_mask_rate: float = 0.15
    frame_mask_rate: float = 0.15
    frame_shuffle_rate: float = 0.15

    def __post_init__(self) -> None:
        require_at_least(self, "data.", clip_seconds=0.1, max_tokens=3, queries=1)
        require_shares(self, "data.")
