"""Features as other programs save them, checked and turned into what a shard stores. Pickles are never loaded."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_size


def read_rows(open_entry: Callable[[], Any], array: str | None) -> np.ndarray:
    """Finite fp16 `(rows, width)`. `open_entry` gives an array, or a mapping among whose arrays `array` chooses."""
    try:
        values = _only_array(open_entry(), array)
    except BadSample:
        raise
    except Exception as error:  # Parsers of zip, NumPy and HDF5 raise many types.
        raise BadSample(f"its features {fault_of(error)}") from error
    shape = values.shape
    # Pooling leaves axes of length one, and a lone vector stands for a short clip.
    values = (
        values[None] if values.ndim == 1 else values.squeeze(tuple(a for a in range(1, values.ndim) if shape[a] == 1))
    )
    if values.ndim != 2 or not values.size:
        raise BadSample(f"its features have the shape {shape}, not (rows, width)")
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    if not np.isfinite(halves).all():
        raise BadSample("its features " + ("do not fit in fp16" if np.isfinite(values).all() else "are not finite"))
    return halves


def _only_array(found: Any, array: str | None) -> np.ndarray:
    if isinstance(found, Mapping):
        names = sorted(found)
        if array not in names and (array or len(names) != 1):
            raise BadSample(f"its features hold the arrays {names[:8]}; choose one with --array")
        found = entry_of(found, array or names[0])
    if isinstance(found, Mapping) or found.dtype.kind not in "fiu":
        raise BadSample("its features are not an array of numbers")
    require_size(found.nbytes)
    return np.asarray(found)


def entry_of(entries: Any, name: str) -> Any:
    if isinstance(entries, np.lib.npyio.NpzFile) and entries.zip:  # It unpacks an entry at once.
        require_size(entries.zip.getinfo(f"{name}.npy").file_size)
    return entries[name]


def fault_of(error: Exception) -> str:
    # NumPy's own message would advise unpickling.
    if "pickle" in str(error) or "Python objects" in str(error):
        return "cannot be read as plain numbers, and pickled objects are never loaded"
    return f"cannot be read ({error})"
