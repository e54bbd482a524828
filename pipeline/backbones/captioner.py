"""Frames to dense captions: an image-captioning model describes a frame and parts of it."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.backbones.hub import load_whole, loading, weights_label

CAPTIONER_WEIGHTS = "Salesforce/blip-image-captioning-base"
VIEWS = ((0, 0, 1, 1), (0, 0, 0.6, 0.6), (0.4, 0.4, 1, 1), (0.4, 0, 1, 0.6), (0, 0.4, 0.6, 1))
"""x1, y1, x2 and y2 of the whole frame, then of its corners, which overlap so that little is cut in two."""

_MOST_TOKENS = 20


class Captioner(nn.Module):
    """uint8 `(rows, 1, size, size, 3)` to each row's distinct captions, decoded greedily."""

    def __init__(
        self, weights: str | None = None, *, rate: float = 1.0, size: int | None = None, regions: int | None = None
    ) -> None:
        super().__init__()
        if regions is not None and regions > len(VIEWS):
            raise UserError(f"the captioner describes a frame and its four corners; lower --regions to {len(VIEWS)}")
        self.views = VIEWS[:regions]
        weights = weights or CAPTIONER_WEIGHTS
        with loading(weights, "an image-captioning model") as transformers:
            self.network = load_whole(transformers.AutoModelForImageTextToText, weights)
            self._processor = transformers.AutoImageProcessor.from_pretrained(weights, trust_remote_code=False)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(weights, trust_remote_code=False)
        # Given a folder without one, `transformers` makes up a tokeniser that knows no word.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise UserError(f"{weights} has no tokeniser; save the model's processor in that folder too")
        blank = torch.zeros(1, 3, 64, 64, dtype=torch.uint8)
        try:
            with torch.inference_mode():
                self._describe(blank, most_tokens=1)
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, KeyError) as error:
            raise UserError(
                f"{weights} cannot caption a picture without a prompt ({str(error).strip()[:200]}); "
                f"name a BLIP, GIT or vision-encoder-decoder model, such as {CAPTIONER_WEIGHTS}"
            ) from error
        size = size or self._pixels(blank).shape[-1]
        self.extractor = Extractor("captioner", weights_label(weights), 0, rate, size, 1, "dense_captions")

    def forward(self, frames: Tensor) -> list[list[str]]:
        pictures, size = frames[:, 0].permute(0, 3, 1, 2), frames.shape[2]
        by_view = []
        for view in self.views:
            left, top, right, bottom = (round(edge * size) for edge in view)
            by_view.append(self._describe(pictures[..., top:bottom, left:right]))
        return [[text for text in dict.fromkeys(texts) if text] for texts in zip(*by_view, strict=True)]

    def _pixels(self, pictures: Tensor) -> Tensor:
        inputs = self._processor(list(pictures.cpu()), input_data_format="channels_first", return_tensors="pt")
        return inputs["pixel_values"].to(pictures.device)

    def _describe(self, pictures: Tensor, most_tokens: int = _MOST_TOKENS) -> list[str]:
        network: Any = self.network
        ids = network.generate(
            pixel_values=self._pixels(pictures), max_new_tokens=most_tokens, do_sample=False, num_beams=1
        )
        return [" ".join(text.split()) for text in self._tokenizer.batch_decode(ids, skip_special_tokens=True)]
