"""What the architectures' `model` sections share. It imports no torch, so a recipe can be checked at once."""

from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal

from datamodules.core.errors import UserError
from pipeline.config.sections import require_at_least

Kernel = Literal["auto", "sdpa", "flash", "flex"]
"""`auto` is flash wherever that serves."""
Normalisation = Literal["softmax", "sum"]
"""Of constrained attention's weights."""
BERT_STD = 0.02
AUTO_TOWER = "auto"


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
    head_share: float = field(default=1.0, kw_only=True)
    """Of each attention layer's heads, those that pruning has left."""

    @property
    def kept_heads(self) -> int:
        return max(1, round(self.heads * self.head_share))

    @property
    def attention_width(self) -> int:
        return self.width // self.heads * self.kept_heads

    def __post_init__(self) -> None:
        if not 0 < self.head_share <= 1:
            raise UserError(f"model.head_share is {self.head_share}; give a share above 0 and at most 1")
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
    _: KW_ONLY
    text_tower: str | None = None
    """A public text encoder that embeds texts beside the architecture's own. `auto` takes the backbone's."""
    train_text_tower: bool = False
    text_tower_precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of a frozen tower."""
    tower_temperature: float = 0.02
    query_bank: int | None = None
    """How many training captions the towers keep, to mark down clips that fit many texts."""
    share_layers: bool = False
    share_modalities: bool = False

    fine_tuning_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that a fine-tuning recipe may change, as no weight's shape depends on them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", initial_std=0, tower_temperature=0.001, query_bank=0)
