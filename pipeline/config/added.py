"""The `added` section of a recipe."""

from dataclasses import dataclass, field

from datamodules.core.errors import UserError
from pipeline.config.sections import require_at_least, require_shares


@dataclass(frozen=True)
class AddedConfig:
    word_mask_rate: float = 0.15
    frame_mask_rate: float = 0.15
    sentence_shuffle_rate: float = 0.15
    frame_shuffle_rate: float = 0.15
    min_clip_seconds: float = 5.0
    category_kinds: list[str] = field(default_factory=lambda: ["category"])
    hard_negatives: int = 3

    def __post_init__(self) -> None:
        require_shares(self, "added.")
        require_at_least(self, "added.", min_clip_seconds=0, hard_negatives=1)
        if not self.category_kinds:
            raise UserError("added.category_kinds is empty; name a kind of label, as in [category]")
