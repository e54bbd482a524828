"""A text tower that does not train. It is no part of a model's weights, and its outputs are kept for other runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.io import cache
from pipeline.backbones.hub import weights_label
from pipeline.backbones.towers.text import TextTower
from pipeline.core.devices import DTYPES, Precision, autocast, seeded


@dataclass(frozen=True)
class TowerSpec:
    """What a model records of its text tower."""

    name: str
    weights: str
    width: int
    parameters: int
    is_aligned: bool = False
    """Whether the model's features come from the image tower that was trained with it."""
    is_held: bool = False
    """Whether the model's weights include the tower's, as they do once it has trained."""

    @classmethod
    def of(cls, name: str, precision: Precision) -> "TowerSpec":
        facts = cache.name_for("text tower", label := weights_label(name))
        if (known := cache.load(facts, 16)) is None:  # A run whose texts are all cached then never loads the tower.
            tower = _loaded(name, label, precision, torch.device("cpu"))
            with torch.no_grad():
                width = tower(["a"]).shape[1]
            cache.keep(
                facts, known := np.array([width, sum(p.numel() for p in tower.parameters())], np.int64).tobytes()
            )
        width, parameters = np.frombuffer(known, np.int64).tolist()
        return cls(name, label, width, parameters)

    def load(self) -> TextTower:
        if (label := weights_label(self.name)) != self.weights:
            raise UserError(f"{self.name} holds other weights ({label}) than the model's text tower; put those back")
        with seeded(0):
            return TextTower(self.name)


@torch.no_grad()
def frozen_embeddings(
    spec: TowerSpec, texts: Sequence[str], precision: Precision, device: torch.device, cached: bool
) -> Tensor:
    """fp32 `(texts, width)`. A GPU never uses the cache, as storing a result would make the host wait for it."""

    def embed(some: Sequence[str]) -> Tensor:
        with autocast(device, "fp32"):
            return _loaded(spec.name, spec.weights, precision, device)(some).float()

    def kept(text: str) -> bytes:
        name = cache.name_for(spec.weights, precision, text)
        if (row := cache.load(name, 4 * spec.width)) is None:
            # Alone, because a batch's shape moves the last bits, which must not depend on what was cached before.
            cache.keep(name, row := embed([text]).numpy().tobytes())
        return row

    if not cached or device.type != "cpu":
        return embed(texts)
    return torch.frombuffer(bytearray().join(map(kept, texts)), dtype=torch.float32).view(len(texts), spec.width)


@lru_cache(maxsize=2)
def _loaded(name: str, weights: str, precision: Precision, device: torch.device) -> TextTower:
    with torch.inference_mode(False):
        return TowerSpec(name, weights, 0, 0).load().requires_grad_(False).to(device, DTYPES[precision])
