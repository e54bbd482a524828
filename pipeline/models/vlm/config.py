"""The `model` and `data` sections of a VLM recipe. The defaults are the paper's."""

from dataclasses import dataclass

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig
from pipeline.config.sections import require_at_least, require_shares


@dataclass(frozen=True)
class VLMConfig(ModelConfig):
    text_layers: int = 12
    text_positions: int = 512
    frame_slots: int = 32
    """Positions kept for frames. The text's come after them however short the clip is."""
    separator_id: int | None = None
    """The token that closes the frames. A new model fills in its tokeniser's `[SEP]`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", text_layers=1, text_positions=1, frame_slots=1, separator_id=0)


@dataclass(frozen=True)
class VLMData:
    clips_per_video: int = 32
    min_target_words: int = 8
    max_target_words: int = 64
    """A timed caption absorbs its neighbours until it has a number of tokens sampled between these two."""
    max_tokens: int = 63
    """Of `[CLS] text [SEP]`."""
    word_mask_rate: float = 0.15
    frame_mask_rate: float = 0.15
    whole_text_rate: float = 0.25
    """The share of clips that have every word selected and no frame."""
    whole_video_rate: float = 0.25
    """The share that have every frame selected and no word."""

    def __post_init__(self) -> None:
        require_at_least(
            self, "data.", clips_per_video=1, min_target_words=0, max_target_words=self.min_target_words, max_tokens=3
        )
        require_shares(self, "data.")
        if self.whole_text_rate + self.whole_video_rate > 1:
            raise UserError("data.whole_text_rate and data.whole_video_rate add up to more than 1; lower one")
