"""Architectures by name. Stored files hold these names, never import paths."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from datamodules.errors import UserError

if TYPE_CHECKING:
    from pipeline.training.module import PretrainingModule

ARCHITECTURES = {"univl": "UniVLModule"}
"""The LightningModule that each package under `pipeline.models` offers."""


def find_architecture(name: Any) -> type[PretrainingModule]:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise UserError(f"the architecture {name!r} is unknown; use one of {', '.join(ARCHITECTURES)}")
    return getattr(importlib.import_module(f"pipeline.models.{name}.module"), ARCHITECTURES[name])
