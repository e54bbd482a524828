"""The `model` and `data` sections of a DeCEMBERT recipe.

The default sizes are the paper's. A key that a stored run may lack defaults to what that run did, and
`decembert/paper` sets the authors' form.
"""

from dataclasses import dataclass
from typing import Literal

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig, Normalisation
from pipeline.config.sections import require_at_least, require_shares

NO_STREAM = "none"
CutFrom = Literal["later", "earlier"]


@dataclass(frozen=True)
class DeCEMBERTConfig(ModelConfig):
    norm_eps: float = 1e-5
    text_layers: int = 12
    """BERT's layers, which read frames and text together."""
    video_layers: int = 1
    text_positions: int = 512
    video_positions: int = 512
    projection_width: int = 1024
    """Between the two linear maps of a frame's feature."""
    attention_normalisation: Normalisation = "softmax"
    """How the attention that three captions get becomes the distribution whose entropy is the loss."""
    label_smoothing: float = 0.0
    """Of `mlm`."""
    frame_dropout: bool = True
    """Whether `dropout` applies to the embedded frames."""
    pretrained_match_head: bool = False
    """Whether the matching head starts from the pooler and next-sentence classifier of `text_weights`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", text_layers=1, video_layers=1, projection_width=1)
        if not 0 <= self.label_smoothing < 1:
            raise UserError(f"model.label_smoothing is {self.label_smoothing}; it must be at least 0 and below 1")


@dataclass(frozen=True)
class DeCEMBERTData:
    min_window: int = 3
    """The number of consecutive ASR captions is sampled between this and `max_window`."""
    max_window: int = 8
    caption_tokens: int = 12
    """For each caption of a window, and for the task name, with the closing `[SEP]`."""
    max_tokens: int = 48
    """For a caption that stands alone, as an untimed one or a query does."""
    repeats_cut_from: CutFrom = "later"
    """Which of two captions loses the words that end one and begin the other."""
    centre_frames: Literal["overlapping", "rounded_up"] = "overlapping"
    """The centre caption's frames: those that it overlaps, or from its start to its end, both rounded up."""
    task_label: str | None = "task"
    """The record's label that names its task."""
    mask_task: bool = False
    dense_captions: str = "auto"
    """A stored stream's name; "auto" for the one that the shards have; "tiny" to word them from the frames; "none"."""
    dense_frames: int = 7
    dense_captions_per_frame: int = 5
    dense_tokens: int = 210
    dense_sampling: Literal["by_frame", "pooled"] = "by_frame"
    """Training draws frames and then their captions, or as many from all the frames' captions, in random order."""
    word_mask_rate: float = 0.15
    always_mask: bool = False
    """Whether every selected word becomes `[MASK]`. Otherwise 80% do, as in BERT."""
    mismatch_rate: float = 0.5
    mlm_on_mismatched: bool = False
    same_video_rate: float = 0.5
    """The share of mismatched pairs whose text is another window of the same video."""
    same_video_overlap: bool = False
    """Whether that window is any with another first caption. Otherwise it is as long as the true one, and disjoint."""

    def __post_init__(self) -> None:
        require_at_least(self, "data.", min_window=3, caption_tokens=2, max_tokens=3, dense_tokens=2)
        require_at_least(self, "data.", dense_frames=1, dense_captions_per_frame=1)
        if self.max_window < self.min_window:
            raise UserError(f"data.max_window {self.max_window} is below data.min_window {self.min_window}; raise it")
        require_shares(self, "data.")

    @property
    def most_text_tokens(self) -> int:
        narration = max(self.max_tokens, 1 + self.max_window * self.caption_tokens)
        task = self.caption_tokens if self.task_label else 0
        return (0 if self.dense_captions == NO_STREAM else self.dense_tokens) + narration + task
