"""The `model` and `data` sections of an ActBERT recipe.

The defaults are PaddleVideo's, except for `action_classes`, `global_region` and `mlm_on_mismatched`. `actbert/paper`
sets those.
"""

from dataclasses import dataclass
from typing import Literal

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig, TransformerConfig
from pipeline.config.sections import require_at_least, require_shares

PUBLISHED_REGION_FEATURE_WIDTH, PUBLISHED_REGION_CLASSES = 2048, 1601
GlobalRegion = Literal["shown", "all"]


@dataclass(frozen=True)
class ActBERTConfig(ModelConfig):
    """`width`, `heads` and `feedforward_width` are those of the text and the action stream."""

    text_layers: int = 12
    action_layers: int = 3
    region_layers: int = 2
    tangled_blocks: int = 2
    text_positions: int = 512
    action_positions: int = 0
    """Zero gives actions no position."""
    region_width: int = 1024
    region_heads: int = 8
    region_feedforward_width: int = 1024
    tangled_width: int = 1024
    """Of a tangled block's queries, keys and values, and of the pooled states that matching combines."""
    tangled_heads: int = 8
    action_classes: int = 401
    verbs: list[str] | None = None
    """The verb of each action class. None takes the shards' commonest."""
    region_feature_width: int | None = None
    """None takes it from the shards, as for the three keys below."""
    region_classes: int | None = None
    region_extractor: str | None = None
    region_extractor_weights: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, "model.", tangled_blocks=1, action_positions=0, action_classes=1)
        require_at_least(self, "model.", region_feedforward_width=1, region_feature_width=1, region_classes=1)
        for part in ("region", "tangled"):
            width, heads = getattr(self, f"{part}_width"), getattr(self, f"{part}_heads")
            if min(width, heads) < 1 or width % heads:
                raise UserError(f"model.{part}_width {width} must be a positive multiple of model.{part}_heads {heads}")
        if min(self.text_layers, self.action_layers, self.region_layers) < self.tangled_blocks:
            raise UserError(
                "a layer of each stream follows each tangled block, so model.text_layers, action_layers and "
                f"region_layers must be at least model.tangled_blocks, {self.tangled_blocks}; raise them or lower it"
            )
        if self.verbs and not len(set(self.verbs)) == len(self.verbs) <= self.action_classes:
            raise UserError(
                f"model.verbs lists {len(self.verbs)} verbs; list each once, and no more than "
                f"model.action_classes, {self.action_classes}"
            )

    @property
    def region_stream(self) -> TransformerConfig:
        sizes = self.region_width, self.region_heads, self.region_feedforward_width
        dropouts = self.dropout, self.attention_dropout
        return TransformerConfig(*sizes, self.norm_eps, *dropouts, self.attention_kernel, head_share=self.head_share)


@dataclass(frozen=True)
class ActBERTData:
    regions: str = "auto"
    """A stored stream's name; "auto" for the one that the shards have; "tiny" to derive them from the frames."""
    actions: str = "auto"
    """Likewise for the labels of masked actions, where "tiny" mines the captions for verbs."""
    max_regions: int = 36
    global_region: GlobalRegion = "shown"
    """The regions that its mean counts. With "all", hidden ones count as zeros."""
    max_tokens: int = 36
    min_clip_seconds: float = 5.0
    """A shorter caption absorbs its neighbours."""
    word_mask_rate: float = 0.15
    action_mask_rate: float = 0.15
    region_mask_rate: float = 0.15
    mismatch_rate: float = 0.5
    mlm_on_mismatched: bool = False
    action_label: Literal["random", "commonest"] = "random"
    """Which of an action's verbs is its label. The stream lists first those that the captions use most."""

    def __post_init__(self) -> None:
        require_at_least(self, "data.", max_regions=1, max_tokens=3, min_clip_seconds=0)
        require_shares(self, "data.")
