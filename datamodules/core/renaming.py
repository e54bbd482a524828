"""Keeping released import paths, names and keywords working after they have been renamed."""

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import ModuleType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def alias_of(attribute: str) -> Any:
    """A read-only attribute that gives another."""
    return property(attrgetter(attribute), doc=f"The former name of `{attribute}`.")


def former_keywords(**current_names: str) -> Callable[[F], F]:
    """Let a function or a class also take these keywords, each in place of the one that it is mapped to."""

    def decorate(function: Any) -> Any:
        if isinstance(function, type):
            function.__init__ = decorate(function.__init__)  # type: ignore[misc]
            return function

        @wraps(function)
        def accepting(*arguments: Any, **keywords: Any) -> Any:
            for former, current in current_names.items():
                if former in keywords and current not in keywords:
                    keywords[current] = keywords.pop(former)
            return function(*arguments, **keywords)

        cast(Any, accepting).former_keywords = current_names
        return accepting

    return decorate


class MovedModules:
    """An import hook. A former path gives the very module that took its place, so classes stay the same objects."""

    def __init__(
        self, package: str, paths: Mapping[str, str], names: Mapping[str, Mapping[str, str]] | None = None
    ) -> None:
        """`names` gives, by former path, what each name that the new module lacks is now: `name` or `module:name`."""
        self._paths = {f"{package}.{former}": f"{package}.{current}" for former, current in paths.items()}
        self._names = {f"{package}.{former}": places for former, places in (names or {}).items()}

    def install(self) -> None:
        # First, or the children of a moved package would be found in its new folder and be run a second time.
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, cast(Any, self)) if name in self._paths else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        module = importlib.import_module(self._paths[placeholder.__name__])
        for former, place in self._names.get(placeholder.__name__, {}).items():
            home, _, current = place.rpartition(":")
            setattr(module, former, getattr(importlib.import_module(home) if home else module, current))
        sys.modules[placeholder.__name__] = module
