"""The dual encoder downstream: each side alone, and never a pair."""

from typing import Any, NoReturn

from torch import Tensor, nn

from datamodules.core.errors import UserError
from pipeline.models.common.downstream import Downstream, Inputs, Texts, Use


class DualEncoderDownstream(Downstream):
    remembers_words = False
    reads_subtitles = False
    corrects_towers = False

    def frame_states(self, network: Any, inputs: Inputs) -> Tensor:
        features = network.features(inputs.video)
        return features if self.model.text_tower else network.video_projection(features)

    def text_states(self, network: Any, texts: Texts) -> Tensor:
        return network.text_projection(texts.mask.queries.mean(network.text_encoder(*texts)))

    def width(self, network: Any, use: Use) -> int:
        if use == "pairs" or (use == "text" and self.model.text_tower):
            self._refuse()
        return network.feature_width if self.model.text_tower else self.model.width

    def parts(self, network: Any, use: Use) -> list[nn.Module]:
        if self.model.text_tower:
            return []
        return [network.text_encoder, network.text_projection] if use == "text" else [network.video_projection]

    def _refuse(self) -> NoReturn:
        raise UserError("the plain dual encoder cannot be fine-tuned for this task; use another architecture")
