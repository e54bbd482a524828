"""The `model` and `data` sections of a dual encoder's recipe."""

from dataclasses import dataclass

from pipeline.config.model import ModelConfig
from pipeline.config.sections import require_at_least


@dataclass(frozen=True)
class DualEncoderConfig(ModelConfig):
    text_layers: int = 12
    """Of its own text encoder, which it does not have beside a text tower."""
    text_positions: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", text_layers=1, text_positions=3)


@dataclass(frozen=True)
class DualEncoderData:
    max_tokens: int = 32

    def __post_init__(self) -> None:
        require_at_least(self, "data.", max_tokens=3)
