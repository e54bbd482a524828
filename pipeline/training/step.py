"""One optimiser step as callbacks see it, and the hooks that the module offers them besides Lightning's."""

from typing import Any, NamedTuple

from datamodules.datamodule import Skip
from pipeline.core.devices import Readout


class Step(NamedTuple):
    """A step that has been taken. Its figures may still be on their way from the device, and reading one waits."""

    number: int
    position: int
    """That of the data after it."""
    kind: str
    """Steps of one kind have comparable losses."""
    weights: dict[str, float]
    learning_rate: float
    figures: Readout
    keys: list[str]
    skips: list[Skip]
    """This rank's, as are `keys`."""

    @property
    def gradient_norm(self) -> float:
        return self.figures[0].item()

    @property
    def own_losses(self) -> list[float]:
        """This rank's part of each objective's loss. The parts of all ranks add up to it."""
        return self.figures[1].tolist()

    @property
    def own_loss(self) -> float:
        return sum(weight * loss for weight, loss in zip(self.weights.values(), self.own_losses, strict=True))


class StepHooks:
    """The module calls these on each of the Trainer's callbacks that has them, alike on every rank."""

    def numbers_to_sum(self, module: Any) -> dict[str, float]:
        """What `module.summed` is to add up over the ranks. One collective a step serves all callbacks."""
        return {}

    def confirm_step(self, module: Any, is_last: bool) -> None:
        """Raise if the step just taken must not be logged, validated or saved."""

    def on_progress(self, next_within_seconds: float) -> None:
        """Long work between steps has got further."""
