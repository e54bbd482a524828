"""A public text tower and the video's features as one space, which the architecture's own states correct."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.backbones.towers.frozen import TowerSpec, frozen_embeddings
from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.kernels.packing import Packing
from pipeline.objectives.completion import dot_products

_STRENGTH_RATE = 40
"""The bank's strength must near 1 while the adapters' weights move by hundredths."""
_TEXT_COORDINATE = 0.25
"""About as large as a handicap then is, which suits an index that rounds its embeddings."""


class _Correction(nn.Module):
    """It starts at zero, so that it changes nothing before it has learned."""

    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.linear = Dropout(dropout), nn.Linear(inputs, outputs, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.linear(self.dropout(F.normalize(states.float(), dim=-1))).float()


class QueryBank(nn.Module):
    """Some training captions, by which a clip that fits many texts is marked down (Bogolin et al., 2022).

    The handicap is one more coordinate of the embeddings, so that their product is still the score.
    """

    texts: Tensor
    """The tower's unit vectors."""

    def __init__(self, size: int, width: int, temperature: float) -> None:
        super().__init__()
        self.register_buffer("texts", torch.zeros(size, width))
        self.strength, self._temperature = nn.Parameter(torch.zeros(1)), temperature

    def forward(self, clips: Tensor, texts: Tensor) -> Tensor:
        """`(clips, 1)`, from both as the towers embed them."""
        fit = (dot_products(clips, texts) / self._temperature).logsumexp(1, keepdim=True) - math.log(len(texts))
        return -_STRENGTH_RATE * self.strength.float() * self._temperature * fit / _TEXT_COORDINATE


class Towers(nn.Module):
    """Each side is its tower's unit vector, plus a linear map of that and one of the architecture's own state."""

    caches_texts = True
    """Whether a frozen tower's outputs are kept on disk."""

    def __init__(self, tower: TowerSpec, config: Any, feature_width: int, own_widths: tuple[int, int] | None) -> None:
        super().__init__()
        self.tower, self.precision = tower, config.text_tower_precision
        self.text = tower.load() if tower.is_held else None
        self.text_adapter = _Correction(tower.width, tower.width, config.dropout)
        self.video_adapter = _Correction(feature_width, tower.width, config.dropout)
        self.from_text = _Correction(own_widths[0], tower.width, config.dropout) if own_widths else None
        self.from_video = _Correction(own_widths[1], tower.width, config.dropout) if own_widths else None
        self.bank = QueryBank(config.query_bank, tower.width, config.tower_temperature) if config.query_bank else None
        if not tower.is_aligned:
            nn.init.normal_(self.video_adapter.linear.weight, std=tower.width**-0.5)

    @property
    def reads_own_states(self) -> bool:
        return self.from_text is not None

    @torch.no_grad()
    def fill_bank(self, texts: Sequence[str]) -> None:
        """From evenly spaced ones of these captions."""
        if self.bank is not None:
            chosen = [texts[number * len(texts) // len(self.bank.texts)] for number in range(len(self.bank.texts))]
            vectors = frozen_embeddings(self.tower, chosen, self.precision, torch.device("cpu"), cached=True)
            self.bank.texts.copy_(F.normalize(vectors, dim=-1))

    def embed_texts(self, texts: Sequence[str], own: Tensor | None, device: torch.device) -> Tensor:
        if self.text is None:
            vectors = frozen_embeddings(self.tower, texts, self.precision, device, self.caches_texts)
        else:
            vectors = self.text(texts).float()
        total = F.normalize(vectors, dim=-1) + self.text_adapter(vectors)
        unit = F.normalize(total if self.from_text is None else total + self.from_text(own), dim=-1)
        return unit if self.bank is None else F.pad(unit, (0, 1), value=_TEXT_COORDINATE)

    def embed_clips(self, features: Tensor, frames: Packing, own: Tensor | None) -> Tensor:
        mean = F.normalize(frames.mean(F.normalize(features, dim=-1)), dim=-1)
        total = mean + self.video_adapter(mean) if self.tower.is_aligned else self.video_adapter(mean)
        unit = F.normalize(total if self.from_video is None else total + self.from_video(own), dim=-1)
        if self.bank is None:
            return unit
        banked = self.bank.texts.float()
        banked = F.normalize(banked + self.text_adapter.linear(banked), dim=-1)
        return torch.cat([unit, self.bank(unit, banked)], 1)
