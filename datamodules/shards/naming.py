"""The grammar of `SHARDS`: datasets joined by `::`, each with an optional weight and a path, URL or command."""

import math
import posixpath
import re
from contextlib import suppress
from typing import NamedTuple

from datamodules.core.errors import UserError
from datamodules.io import storage
from datamodules.shards import piped
from datamodules.shards.stores import PipeStore, Store

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SEPARATOR = re.compile(r"::(?![\da-fA-F:]*\])")  # Not that of an IPv6 address.
_WEIGHT = re.compile(r"\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*\*\s*(.*)", re.DOTALL)
_PREPARED_NAME = re.compile(r"(?<![\w.-])shard-\d{6}(?:-\d{3,})?\.tar(?![\w.-])")


class Dataset(NamedTuple):
    pattern: str
    weight: float | None


def datasets_in(location: str) -> list[Dataset]:
    parts = _SEPARATOR.split(location)
    datasets = [_weighed(part.strip() if len(parts) > 1 else part) for part in parts]
    if not all(dataset.pattern for dataset in datasets):
        raise UserError(f"{location!r} has an empty part; write several datasets as in '3*first::1*second'")
    if len({dataset.weight is None for dataset in datasets}) > 1:
        raise UserError(f"{location} weighs only some of its datasets; weigh all or none, as in '3*first::1*second'")
    return datasets


def _weighed(part: str) -> Dataset:
    if not (match := _WEIGHT.fullmatch(part)):
        return Dataset(part, None)
    try:
        weight = float(match[1])
    except ValueError:
        weight = 0
    if not 0 < weight < math.inf:
        raise UserError(f"the weight of {match[2]} is {match[1]}; give a number above zero, or leave the dataset out")
    return Dataset(match[2], weight)


def expand_braces(pattern: str) -> list[str]:
    if "{" in pattern or "}" in pattern:
        from braceexpand import braceexpand

        with suppress(ValueError):  # A lone brace is part of a name.
            return list(braceexpand(pattern, escape=False))
    return [pattern]


def stores_in(pattern: str) -> list[tuple[Store, str | None]]:
    """Each tar that the pattern names with its store, or None for a whole folder."""
    paths = expand_braces(pattern)
    if pattern.startswith(piped.PREFIX):
        return _piped(pattern, paths)
    stores: dict[str, Store] = {}
    found: list[tuple[Store, str | None]] = []
    for typed in paths:
        path, signature = storage.split_query(typed)
        if not path.endswith(".tar") and signature.endswith(".tar"):  # The query names the file: get?file=0.tar
            path, signature = typed, ""
        if path.endswith(COMPRESSED_SUFFIXES):
            raise UserError(f"{path} is compressed; unpack it, or convert it with `vidlang prepare webdataset`")
        folder, name = posixpath.split(path) if path.endswith(".tar") else (path, None)
        if folder not in stores:
            stores[folder] = Store(storage.absolute(folder) + signature)
        if name and signature:
            stores[folder].signatures[name] = signature
        found.append((stores[folder], name))
    return found


def _piped(pattern: str, commands: list[str]) -> list[tuple[Store, str | None]]:
    """Commands that differ only in a prepared tar's name make one folder, and so do all the others together."""
    folders: dict[str, dict[str, str]] = {}
    for number, command in enumerate(commands):
        if len(names := set(_PREPARED_NAME.findall(command))) == 1:
            folder, name = _PREPARED_NAME.sub("*.tar", command), names.pop()
        else:
            folder, name = pattern, f"piped-{number:06d}.tar"
        folders.setdefault(folder, {})[name] = command
    stores = [PipeStore(folder, named, prepared=folder != pattern) for folder, named in folders.items()]
    return [(store, name) for store in stores for name in store.tar_names()]
