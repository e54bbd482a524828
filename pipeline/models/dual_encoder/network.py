"""A linear map of a text encoder's mean state, and one of a clip's mean features. Added objectives train it."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from pipeline.layers.embeddings import TextEncoder
from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.transformer import LayerNorm
from pipeline.models.common.base import Losses, Network, Work
from pipeline.models.dual_encoder.config import DualEncoderConfig


class PlainDualEncoder(Network):
    """With a text tower it has no weights of its own, as the towers' adapters are those two maps."""

    def __init__(self, config: DualEncoderConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        if config.text_tower is None:
            self.text_encoder = TextEncoder(config, vocabulary_size, config.text_positions, config.text_layers)
            self.text_projection = nn.Linear(config.width, config.width)
            norm, linear = LayerNorm(feature_width, config.norm_eps), nn.Linear(feature_width, config.width)
            self.video_projection = nn.Sequential(norm, Dropout(config.dropout), linear)
            self.draw_weights(self)

    def losses(self, batch: Any, objectives: Collection[str]) -> Losses:
        return Losses({}, {})

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        return []

    def load_text_weights(self, weights: TextWeights) -> None:
        if self.config.text_tower is None:
            weights.initialise(self.text_encoder)

    def work(self, batch: Any, objectives: Collection[str]) -> Work:
        return Work(0, 0)

    def word_table(self) -> Tensor | None:
        return None if self.config.text_tower else self.text_encoder.words.weight
