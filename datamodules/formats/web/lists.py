"""Lists written into a table's cell, as pandas writes them: `['a', "b's"]`."""

import ast
import json
import reprlib
from typing import Any

from datamodules.core.errors import UserError
from datamodules.formats.common.rows import Row


def list_in(row: Row, key: str) -> list[Any]:
    """The cell's list, whether it is stored as one or written in JSON or as a Python literal. Nothing is run."""
    value = row.get(key)
    try:
        found = _parse(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        found = None
    if not isinstance(found, list):
        raise UserError(f"{row.where}: the {key} is {reprlib.repr(value)}; write a list of plain values, as ['a', 'b']")
    return [list(item) if isinstance(item, tuple) else item for item in found]


def _parse(text: str) -> object:
    try:
        return json.loads(text)  # First, since Python reads some of JSON's escapes differently.
    except json.JSONDecodeError:
        return ast.literal_eval(text)
