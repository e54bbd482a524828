"""From plain mappings to typed sections, with errors that name the key."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from datamodules.core.errors import UserError

T = TypeVar("T")

_NULLS = ("", "~", "null")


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
    typed = typed_values(section, values, name)
    if missing := [key for key in _describe(section)[1] if key not in typed]:  # type: ignore[arg-type]
        raise UserError(f"the recipe lacks {name}.{missing[0]}; add it")
    return section(**typed)


def typed_values(section: Any, values: Any, name: str) -> dict[str, Any]:
    """Some of a section's keys, each checked alone."""
    values, types = require_mapping(values, name), _describe(section)[0]
    require_known(values, types, f"{name}.")
    # The parser takes milliseconds a key, a job reads many sections, and a bare GPU host lacks it.
    return {
        key: _as_typed(value, types[key]) if _is_typed(value, types[key]) else _parsed(value, types[key], name, key)
        for key, value in values.items()
    }


def _parsed(value: Any, hint: Any, section: str, key: str) -> Any:
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False, add_help=False)
    # jsonargparse builds any class that a value typed Any names, which would let a recipe run code.
    parser.add_argument(f"--{key}", type=dict if hint == dict[str, Any] else hint)
    with suppress(ArgumentError):
        if (typed := parser.parse_object({key: value})[key]) is not None or type(None) in get_args(hint):
            return typed
    expected = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
    raise UserError(f"{section}.{key} is {value!r}; it must be {expected}")


def _is_typed(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in inner
    if origin is UnionType:  # Text may spell null.
        return not (isinstance(value, str) and value.strip().lower() in _NULLS) and type(value) in inner
    if origin is dict:
        return type(value) is dict and all(type(k) is str and _is_typed(v, inner[1]) for k, v in value.items())
    if origin is list:
        return type(value) is list and all(_is_typed(item, inner[0]) for item in value)
    return hint is Any or type(value) is hint or (hint is float and type(value) is int)


def _as_typed(value: Any, hint: Any) -> Any:
    if get_origin(hint) is dict:
        return {key: _as_typed(item, get_args(hint)[1]) for key, item in value.items()}
    if get_origin(hint) is list:
        return [_as_typed(item, get_args(hint)[0]) for item in value]
    return float(value) if hint is float else value


@cache
def _describe(section: Any) -> tuple[dict[str, Any], list[str]]:
    hints, fields = get_type_hints(section), dataclasses.fields(section)
    required = [f.name for f in fields if f.default is dataclasses.MISSING and f.default_factory is dataclasses.MISSING]
    return {field.name: hints[field.name] for field in fields}, required


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
