"""A user's own feature extractor: passed to `extract`, or offered by an installed package."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import metadata

from torch import nn

from datamodules.core.errors import UserError

ENTRY_POINTS = "vidlang.backbones"
"""The group under which an installed package offers an `OwnBackbone`. Stored files hold only its name."""


@dataclass(frozen=True)
class OwnBackbone:
    """A network of your own, which `extract` takes in place of a backbone's name."""

    name: str
    build: Callable[[], nn.Module]
    """Gives the network with its weights loaded: uint8 RGB `(rows, window, size, size, 3)` to `(rows, width)`."""
    weights: str
    """Which weights those are. A model accepts only features of the name and weights that it was trained on."""
    size: int = 224
    window: int = 1


def installed_names() -> list[str]:
    return sorted(metadata.entry_points(group=ENTRY_POINTS).names)


def installed(name: str) -> OwnBackbone | None:
    for entry in metadata.entry_points(group=ENTRY_POINTS, name=name):
        if not isinstance(offered := entry.load(), OwnBackbone):
            raise UserError(f"the entry point {name} names {entry.value}; it must name a pipeline.OwnBackbone")
        return replace(offered, name=name)
    return None
