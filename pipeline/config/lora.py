"""The `lora` section of a recipe."""

from dataclasses import dataclass, field

from pipeline.config.sections import require_at_least


@dataclass(frozen=True)
class LoRAConfig:
    rank: int = 0
    """Zero trains without adapters."""
    alpha: float | None = None
    """An adapter's output is scaled by alpha over the rank. None is the rank."""
    parts: list[str] = field(default_factory=list)
    """The parts of the network that are frozen and adapted. Empty is all that have layers to adapt."""

    def __post_init__(self) -> None:
        require_at_least(self, "lora.", rank=0, alpha=1e-6)

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank
