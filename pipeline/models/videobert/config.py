"""The `model` and `data` sections of a VideoBERT recipe. The defaults are the paper's."""

from dataclasses import dataclass

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig
from pipeline.config.sections import require_at_least, require_shares

MOST_VISUAL_WORDS = 2**20


@dataclass(frozen=True)
class VideoBERTConfig(ModelConfig):
    width: int = 1024
    heads: int = 16
    feedforward_width: int = 4096
    text_layers: int = 24
    text_positions: int = 512
    tree_levels: int = 4
    tree_branches: int = 12
    visual_vocabulary: str | None = None
    """A file from `vidlang vocabulary`. Without one, a new run fits the tree before its first step."""
    fit_rows: int = 500_000
    """The most features that the fit holds in memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", text_layers=1, tree_levels=1, tree_branches=2, fit_rows=1)
        if self.tree_levels > 20 or self.visual_words > MOST_VISUAL_WORDS:
            raise UserError(f"model.tree_branches to the power of model.tree_levels may be {MOST_VISUAL_WORDS} at most")

    @property
    def visual_words(self) -> int:
        return self.tree_branches**self.tree_levels


@dataclass(frozen=True)
class VideoBERTData:
    max_tokens: int = 64
    merge_rate: float = 0.5
    """The chance that a sentence takes in the next one, and then the next."""
    max_stride: int = 5
    silent_clip_seconds: float = 24.0
    """The clip of a video without captions: 16 visual words at the paper's rate."""
    word_mask_rate: float = 0.15
    frame_mask_rate: float = 0.15
    mismatch_rate: float = 0.5
    same_video_rate: float = 0.5
    """The share of mismatched texts that come from another time in the same video, where it has one."""

    def __post_init__(self) -> None:
        require_at_least(self, "data.", max_tokens=3, max_stride=1, silent_clip_seconds=0)
        require_shares(self, "data.")
