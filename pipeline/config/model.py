"""What the architectures' `model` sections share. It imports no torch, so a recipe can be checked at once."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from datamodules.core.errors import UserError
from pipeline.config.sections import require_at_least

Kernel = Literal["auto", "sdpa", "flash", "flex"]
"""`auto` is flash wherever that serves."""
Normalisation = Literal["softmax", "sum"]
"""Of constrained attention's weights."""
BERT_STD = 0.02


@dataclass(frozen=True)
class TransformerConfig:
    width: int = 768
    heads: int = 12
    feedforward_width: int = 3072
    norm_eps: float = 1e-12
    dropout: float = 0.1
    """Zero turns off all dropout, attention's included."""
    attention_dropout: float = 0.0
    attention_kernel: Kernel = "auto"

    def __post_init__(self) -> None:
        if min(self.width, self.heads, self.feedforward_width) < 1 or self.width % self.heads:
            raise UserError(f"model.width {self.width} must be a positive multiple of model.heads {self.heads}")
        if not (0 <= self.dropout < 1 and 0 <= self.attention_dropout < 1):
            raise UserError("model.dropout and model.attention_dropout must be at least 0 and below 1")


@dataclass(frozen=True)
class ModelConfig(TransformerConfig):
    """The keys that every recipe's `model` section has."""

    text_weights: str | None = None
    """A Hugging Face BERT-family model or folder, for the tokeniser and the text encoder's first weights."""
    counted_words: int = 4000
    """Without text weights, the vocabulary is this many of the shards' commonest words."""
    initial_std: float = BERT_STD
    """Of new weights. A narrow model needs more than BERT's, or its matching loss stays on the plateau at ln 2."""

    fine_tuning_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that a fine-tuning recipe may change, as no weight's shape depends on them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", initial_std=0)
