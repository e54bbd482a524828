"""What training and the downstream tasks ask of every network."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

from pipeline.backbones import Backbone
from pipeline.layers.attention import Pattern
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.transformer import TransformerConfig


@dataclass(frozen=True)
class ModelConfig(TransformerConfig):
    """The keys that every recipe's `model` section has."""

    text_weights: str | None = None
    """A Hugging Face BERT-family model or folder, for the tokeniser and the text encoder's first weights."""
    counted_words: int = 4000
    """Without text weights, the vocabulary is this many of the shards' commonest words."""


TRAINING_ONLY_KEYS = ("dropout", "attention_dropout", "attention_kernel")
"""Model keys that saved weights do not depend on."""


class Losses(NamedTuple):
    """What a forward pass gives. A tuple, because FSDP and ZeRO must find its tensors to hook the backward pass."""

    by_group: dict[str, Tensor]
    """`(groups,)` losses."""
    embeddings: dict[str, tuple[Tensor, ...]]
    """For each contrastive objective, its `(records, ...)` inputs. The recipe decides their pool of negatives."""


@dataclass(frozen=True)
class Work:
    """The real tokens and frames of a batch, and the FLOPs of its forward and backward pass on them."""

    tokens: int
    flops: int


class Network(nn.Module, ABC):
    """A plain module whose forward pass takes its own batch type and the names of the objectives wanted."""

    backbone: Backbone | None

    def __init__(self, config: Any, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        self.backbone = None

    @abstractmethod
    def forward(self, batch: Any, objectives: Collection[str]) -> Losses: ...

    @abstractmethod
    def contrast(self, objective: str, *embeddings: Tensor) -> Tensor:
        """`(pools,)` losses from this objective's `Losses.embeddings`, arranged as `(pools, records, ...)`."""

    @abstractmethod
    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        """The modules that get a gradient. A stage freezes the rest, so no strategy waits for them."""

    @abstractmethod
    def load_text_weights(self, weights: TextWeights) -> None: ...

    @abstractmethod
    def work(self, batch: Any, objectives: Collection[str]) -> Work: ...

    def features(self, video: Tensor) -> Tensor:
        """fp32 `(rows, features)`, from stored features or, through the backbone, from uint8 frames."""
        if video.is_floating_point():
            return video.float()
        assert self.backbone is not None
        return self.backbone(video).float()

    def backbone_flops(self, video: Tensor) -> int:
        if self.backbone is None or video.is_floating_point():
            return 0
        return len(video) * self.backbone.flops_per_row * (3 if next(self.backbone.parameters()).requires_grad else 1)


@runtime_checkable
class DualEncoder(Protocol):
    """Embeds each side alone as `(sequences, width)`. The dot product of two embeddings scores the pair."""

    def embed_text(self, ids: Tensor, pattern: Pattern) -> Tensor: ...

    def embed_video(self, video: Tensor, pattern: Pattern) -> Tensor: ...
