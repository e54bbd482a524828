"""From plain mappings to typed sections, with errors that name the key."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from jsonargparse import ArgumentError, ArgumentParser

from datamodules.errors import UserError

T = TypeVar("T")


def require_known(keys: Collection[Any], known: Collection[str], prefix: str, what: str = "recipe key") -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), known, 1)
            hint = f"did you mean {prefix}{close[0]}?" if close else f"the choices are {', '.join(known)}"
            raise UserError(f"unknown {what} {prefix}{key}; {hint}")


def require_mapping(values: Any, name: str) -> dict[str, Any]:
    if not isinstance(values, Mapping | None):
        raise UserError(f"{name} must hold `key: value` pairs, not {values!r}")
    return dict(values or {})


def parse_section(section: type[T], values: Any, name: str) -> T:
    """Build the dataclass `section`. A value may be typed already, or be text as given on a command line."""
    values = require_mapping(values, name)
    parser, types, required = _describe(section)  # type: ignore[arg-type]
    require_known(values, types, f"{name}.")
    if missing := [key for key in required if key not in values]:
        raise UserError(f"the recipe lacks {name}.{missing[0]}; add it")
    typed = {}
    for key, value in values.items():
        if _is_typed(value, types[key]):  # The parser takes milliseconds a key, and a job reads many sections.
            typed[key] = value
            continue
        try:
            typed[key] = parser.parse_object({key: value})[key]
            fits = typed[key] is not None or type(None) in getattr(types[key], "__args__", ())
        except ArgumentError:
            fits = False
        if not fits:
            expected = types[key].__name__ if isinstance(types[key], type) else str(types[key]).replace("typing.", "")
            raise UserError(f"{name}.{key} is {value!r}; it must be {expected}")
    return section(**typed)


def _is_typed(value: Any, hint: Any) -> bool:
    if get_origin(hint) is Literal:
        return value in get_args(hint)
    if get_origin(hint) is UnionType:
        return not isinstance(value, str) and type(value) in get_args(hint)  # Text may spell null.
    return type(value) is hint


@cache
def _describe(section: Any) -> tuple[ArgumentParser, dict[str, Any], list[str]]:
    hints, fields = get_type_hints(section), dataclasses.fields(section)
    parser = ArgumentParser(exit_on_error=False, add_help=False)
    for field in fields:
        # jsonargparse builds any class that a value typed Any names, which would let a recipe run code.
        plain = dict if hints[field.name] == dict[str, Any] else hints[field.name]
        parser.add_argument(f"--{field.name}", type=plain)
    required = [f.name for f in fields if f.default is dataclasses.MISSING and f.default_factory is dataclasses.MISSING]
    return parser, {field.name: hints[field.name] for field in fields}, required


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
