"""Any text encoder that `transformers` loads, with its own tokeniser."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.workers.loading import to_device
from pipeline.backbones.hub import is_image_text, keep_one_tower, load_whole, loading

_WHAT = "a text encoder"
_REMEDY = "name a model such as google/siglip-base-patch16-224, or a folder that `save_pretrained` wrote"
_PADDED_FAMILIES = ("siglip", "siglip2")
"""They pool the last slot, and learnt from lower-case texts that were padded to the full length with no mask."""
_MOST_TOKENS = 512


def has_both_towers(name: str) -> bool:
    with loading(name, _WHAT, _REMEDY) as transformers:
        return is_image_text(_model_class(transformers, name))


class TextTower(nn.Module):
    """Texts to `(texts, width)`: an image-text model's own embeddings, or else the mean of the last states."""

    def __init__(self, name: str) -> None:
        super().__init__()
        with loading(name, _WHAT, _REMEDY) as transformers:
            kind = _model_class(transformers, name)
            self.is_paired = is_image_text(kind)
            if not self.is_paired and getattr(kind, "main_input_name", None) != "input_ids":
                raise UserError(f"{name} does not read text; {_REMEDY}")
            model = load_whole(transformers.AutoModel, name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, split_special_tokens=True, padding_side="right"
            )
        if self.is_paired:
            keep_one_tower(model, "text")
        elif hasattr(model, "pooler"):
            model.pooler = None
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", _MOST_TOKENS)
        self._tokenizer, self._most_tokens = tokenizer, min(positions, tokenizer.model_max_length, _MOST_TOKENS)
        self._is_padded = model.config.model_type in _PADDED_FAMILIES

    def forward(self, texts: Sequence[str]) -> Tensor:
        tokens = self._tokenizer(
            [text.lower() for text in texts] if self._is_padded else [text or " " for text in texts],
            padding="max_length" if self._is_padded else True,
            truncation=True,
            max_length=self._most_tokens,
            return_attention_mask=not self._is_padded,
            return_token_type_ids=False,
        )
        inputs = to_device({key: torch.tensor(rows) for key, rows in tokens.items()}, next(self.parameters()).device)
        if self.is_paired:
            embedded = self.model.get_text_features(**inputs)
            return getattr(embedded, "pooler_output", embedded)
        real = inputs["attention_mask"][..., None]
        return (self.model(**inputs).last_hidden_state.float() * real).sum(1) / real.sum(1).clamp(min=1)


def _model_class(transformers: Any, name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return transformers.MODEL_MAPPING.get(type(config), None)
