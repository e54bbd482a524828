"""Architectures by name. Recipes and stored files hold these names, never import paths."""

from __future__ import annotations

import importlib
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any

from datamodules.core.errors import UserError

if TYPE_CHECKING:
    from pipeline.models.common.architecture import Architecture

ARCHITECTURES = {
    "videobert": "VideoBERTArchitecture",
    "hero": "HEROArchitecture",
    "clipbert": "ClipBERTArchitecture",
    "decembert": "DeCEMBERTArchitecture",
    "vlm": "VLMArchitecture",
    "vatt": "VATTArchitecture",
    "victor": "VICTORArchitecture",
    "cbt": "CBTArchitecture",
    "actbert": "ActBERTArchitecture",
    "univl": "UniVLArchitecture",
}
"""The Architecture that each package under `pipeline.models` offers."""
SHIPPED = ARCHITECTURES | {"dual_encoder": "DualEncoderArchitecture"}
"""With the control that they are compared with."""
ENTRY_POINTS = "vidlang.architectures"
"""The group under which an installed package offers more."""


def find_architecture(name: Any) -> type[Architecture]:
    if isinstance(name, str) and name in SHIPPED:
        return getattr(importlib.import_module(f"pipeline.models.{name}.architecture"), SHIPPED[name])
    if name is None:
        raise UserError(f"the recipe names no architecture; give one of {', '.join(ARCHITECTURES)}")
    return _installed(str(name))


def find_sections(name: Any) -> tuple[type, type]:
    """The classes of an architecture's `model` and `data` sections. Those of the ten need no torch."""
    if isinstance(name, str) and name in SHIPPED:
        configs, stem = importlib.import_module(f"pipeline.models.{name}.config"), SHIPPED[name]
        return getattr(configs, stem.replace("Architecture", "Config")), getattr(
            configs, stem.replace("Architecture", "Data")
        )
    architecture = find_architecture(name)
    return architecture.config_class, architecture.data_class


@cache
def _installed(name: str) -> type[Architecture]:
    offered = metadata.entry_points(group=ENTRY_POINTS)
    if name not in offered.names:
        raise UserError(
            f"the architecture {name!r} is unknown; use one of {', '.join([*ARCHITECTURES, *sorted(offered.names)])}, "
            "or install the package that offers it"
        )
    return offered[name].load()
