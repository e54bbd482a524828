"""Public image-text models of CLIP's kind, whose two towers embed pictures and texts in one space."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules.core.errors import UserError
from pipeline.backbones.hub import load_whole, loading

_WHAT = "an image-text model"
_REMEDY = "name a model such as google/siglip2-base-patch16-224, or a folder that `save_pretrained` wrote"
_PADDED_FAMILIES = ("siglip", "siglip2")
"""They pool the last slot, and learnt from lower-case texts that were padded to the full length with no mask."""


class Preprocessing(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int


class ImageTower(nn.Module):
    """Normalised pixels `(frames, 3, size, size)` to embeddings."""

    def __init__(self, name: str) -> None:
        super().__init__()
        with loading(name, _WHAT, _REMEDY) as transformers:
            self.model = _towers(transformers, name)
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        if not (size := getattr(self.model.config.vision_config, "image_size", None)):
            raise UserError(f"{name} takes pictures of no fixed size; {_REMEDY}")
        self.preprocessing = Preprocessing(tuple(processor.image_mean), tuple(processor.image_std), size)
        self.model.text_model = None

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output


class TextTower(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        with loading(name, _WHAT, _REMEDY) as transformers:
            self.model = _towers(transformers, name)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, split_special_tokens=True
            )
        self.model.vision_model = None

    def forward(self, texts: Sequence[str]) -> Tensor:
        config = self.model.config
        is_padded = config.model_type in _PADDED_FAMILIES
        tokens = self._tokenizer(
            [text.lower() for text in texts] if is_padded else list(texts),
            padding="max_length" if is_padded else True,
            truncation=True,
            max_length=min(config.text_config.max_position_embeddings, self._tokenizer.model_max_length),
            return_attention_mask=not is_padded,
            return_token_type_ids=False,
        )
        device = next(self.parameters()).device
        inputs = {key: torch.tensor(rows, device=device) for key, rows in tokens.items()}
        return self.model.get_text_features(**inputs).pooler_output


def _towers(transformers: Any, name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = transformers.MODEL_MAPPING.get(type(config), None)
    if not (hasattr(kind, "get_image_features") and hasattr(kind, "get_text_features")):
        raise UserError(f"{name} is a {config.model_type} model, which does not embed pictures and texts; {_REMEDY}")
    return load_whole(transformers.AutoModel, name)
