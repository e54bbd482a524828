"""Trained weights that a comparison starts from, in place of a pre-training of its own."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.core.errors import UserError
from pipeline.core.naming import WEIGHTS_NAME


@dataclass(frozen=True)
class Weights:
    location: str
    """An export, or one checkpoint of a run."""
    spec: dict[str, Any]
    content: str
    """The same for the same tensors, wherever they are kept."""


def find_weights(path: str) -> Weights:
    from pipeline.backbones.hub import file_label
    from pipeline.hub.exporting import Export, find_model

    found = find_model(path)
    if isinstance(found, Export):
        location = Path(found.location)
        content = file_label(location if location.is_file() else location / WEIGHTS_NAME)
    else:
        content = json.dumps(found.fields["checksums"], sort_keys=True)
    return Weights(found.location, found.spec().to_dict(), content)


def named_paths(arguments: Sequence[str]) -> dict[str, str]:
    """Each is NAME=PATH, or a path whose last part is its name."""
    paths: dict[str, str] = {}
    for argument in arguments:
        match = None if Path(argument).exists() else re.fullmatch(r"([^=/]+)=(.+)", argument)
        name, path = match.groups() if match else (re.sub(r"[^\w.+-]", "-", Path(argument).resolve().name), argument)
        if name in paths:
            raise UserError(f"two of the --weights would be called {name}; name them, as in --weights own={path}")
        paths[name] = path
    return paths
