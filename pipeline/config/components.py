"""`trainer.callbacks` and `trainer.logger`, in the spellings that LightningCLI takes. Nothing is imported here."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from datamodules.core.errors import UserError
from pipeline.config.parsing import require_known, require_mapping

KEYS = ("callbacks", "logger")
OVERRIDE = re.compile(rf"trainer\.({'|'.join(KEYS)})(\+?)(?:\.([^#]+))?(?:#\d+)?")
"""A key that appends to, replaces or changes one of the two. A command line numbers repeats, as `KEY#2`."""
_ARGUMENTS = ("init_args", "dict_kwargs")


def components_in(value: Any, key: str) -> list[dict[str, Any]]:
    """From a name, a mapping with `class_path`, a list of those, or any of them as YAML text."""
    if isinstance(value, str):
        try:
            value = yaml.safe_load(value)
        except yaml.YAMLError as error:
            raise UserError(f"{key} is not valid YAML or JSON: {' '.join(str(error).split())}") from None
    if value is None or isinstance(value, bool):  # Lightning's spellings of "none" and of "the usual ones".
        return []
    return [_component(one, key) for one in (value if isinstance(value, list) else [value])]


def overridden(current: Any, override: re.Match[str], value: Any) -> list[dict[str, Any]]:
    """`KEY+` appends, and `KEY.NAME` or `KEY.init_args.NAME` sets an argument of the last one."""
    name, appends, argument = override.groups()
    key = f"trainer.{name}"
    listed = components_in(current, key)
    if not argument:
        return [*(listed if appends else ()), *components_in(value, key)]
    if argument == "class_path":
        return [*listed[:-1], *components_in(value, key)]
    if not listed:
        raise UserError(f"{key}.{argument} belongs to no class; put `--{key}+=NAME` before it")
    first, _, rest = argument.partition(".")
    kind, argument = (first, rest) if first in _ARGUMENTS and rest else ("init_args", argument)
    return [*listed[:-1], listed[-1] | {kind: listed[-1].get(kind, {}) | {argument: value}}]


def _component(value: Any, key: str) -> dict[str, Any]:
    fields = {"class_path": value} if isinstance(value, str) else value
    if not isinstance(fields, Mapping) or not isinstance(fields.get("class_path"), str):
        raise UserError(f"{key} has {value!r}; give a class's name, or a mapping with `class_path` and `init_args`")
    require_known(fields, ["class_path", *_ARGUMENTS], f"{key}.")
    arguments = {kind: require_mapping(fields.get(kind), f"{key}.{kind}") for kind in _ARGUMENTS}
    try:
        text = json.dumps(arguments)
    except TypeError as error:
        raise UserError(f"the arguments of {fields['class_path']} must be plain values ({error})") from None
    if "class_path" in text:
        raise UserError(
            f"an argument of {fields['class_path']} names another class, which a recipe may not have built; "
            "make the object in Python and pass it to `pipeline.train(callbacks=...)`"
        )
    return {"class_path": fields["class_path"]} | {kind: given for kind, given in arguments.items() if given}
