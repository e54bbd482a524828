"""The `model` and `data` sections of a ClipBERT recipe. The defaults are the paper's."""

from dataclasses import dataclass
from typing import Literal

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig
from pipeline.config.sections import require_at_least, require_shares

CNNName = Literal["tiny", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
Fusion = Literal["mean", "max", "logsumexp"]
RESNET_STAGES = 5


@dataclass(frozen=True)
class ClipBERTConfig(ModelConfig):
    text_layers: int = 12
    text_positions: int = 512
    grid_rows: int = 100
    grid_columns: int = 100
    """Sizes of the two position tables."""
    cnn: CNNName = "resnet50"
    cnn_style: Literal["detectron2", "timm"] = "detectron2"
    """Whose ResNet: they differ in the pixels' scale and order, and in which convolution of a block strides."""
    frozen_stages: int = 2
    """Of a ResNet's five, of which the stem is the first."""
    clip_fusion: Fusion = "logsumexp"
    """How the matching logits of a video's clips become one."""

    fine_tuning_keys = ("clip_fusion",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", text_layers=1, text_positions=1, grid_rows=1, grid_columns=1, frozen_stages=0)
        if self.frozen_stages > RESNET_STAGES:
            raise UserError(f"model.frozen_stages is {self.frozen_stages}; a ResNet has {RESNET_STAGES}")

    @property
    def cnn_stride(self) -> int:
        return 8 if self.cnn == "tiny" else 32

    def grid_side(self, size: int) -> int:
        """Cells along a frame of `size` pixels. The CNN's strides round up, and the pooling after it down."""
        return -(-size // self.cnn_stride) // 2


@dataclass(frozen=True)
class ClipBERTData:
    clips_per_video: int = 1
    """Short clips sampled from a caption's span in training."""
    captions_per_video: int = 2
    """Captions that share the CNN's output for those clips."""
    max_tokens: int = 30
    kept_cells: int | None = 100
    """Cells of each grid that BERT sees in training. None is all."""
    word_mask_rate: float = 0.15
    mismatch_rate: float = 0.5
    mlm_on_mismatched: bool = False
    """Whether the masked words of another video's caption are predicted too, as in the authors' code."""

    def __post_init__(self) -> None:
        require_at_least(self, "data.", clips_per_video=1, captions_per_video=1, max_tokens=3, kept_cells=1)
        require_shares(self, "data.")
