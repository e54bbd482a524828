"""Lists in a table's cells, as Python, NumPy or JSON writes them."""

import ast
import json
import re
import warnings

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
# Python would read NumPy's `['a' 'b']` as one text.
_WITHOUT_COMMAS = re.compile(rf"\[(?:\s*(?:{_QUOTED.pattern}))++\s*\]", re.DOTALL)


def as_list(value: object) -> list[object] | None:
    """None for any other value, such as the caption `[Music]`. Nothing in the cell is run."""
    if isinstance(value, list):
        return value
    if not (isinstance(value, str) and value.startswith("[") and value.endswith("]")):
        return None
    if _WITHOUT_COMMAS.fullmatch(value):
        value = f"[{','.join(_QUOTED.findall(value))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # about unknown escapes
                parsed = parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list):
            return [list(item) if isinstance(item, tuple) else item for item in parsed]
    return None
