"""A package's public names, imported on first use so that `vidlang --help` does not wait for torch."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_exports(
    package: str, modules: dict[str, list[str]], former_names: dict[str, str] | None = None
) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each name in its submodule."""
    homes = {name: module for module, names in modules.items() for name in names}

    def find(name: str) -> Any:
        name = (former_names or {}).get(name, name)
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find
