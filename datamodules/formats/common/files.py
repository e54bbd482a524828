"""Text and JSON files, plain or gzipped, with their faults reported as a user's mistakes."""

import gzip
import json
import os
import reprlib
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from datamodules.errors import UserError


def content_suffix(path: Path) -> str:
    """The lower-case extension that tells what a file holds: `.json` for both `a.JSON` and `a.json.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    if path.is_dir():
        raise UserError(f"{path} is a folder; name the annotation file itself")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read ({error}); check that it is complete and readable") from error


def list_files(folder: Path) -> Iterator[str]:
    """Every file under a folder as a relative POSIX path, in no set order. Follows links and skips hidden names."""
    # Strings, because a Path for each of a million files costs more than the listing itself.
    pending: list[tuple[str, frozenset[Path]]] = [("", frozenset())]
    while pending:
        prefix, ancestors = pending.pop()
        current = (folder / prefix).resolve()
        if current in ancestors:
            continue
        try:
            with os.scandir(current) as entries:
                for entry in entries:
                    if entry.name.startswith(".") or entry.name == "lost+found":
                        continue
                    if entry.is_dir():
                        pending.append((f"{prefix}{entry.name}/", ancestors | {current}))
                    else:
                        yield prefix + entry.name
        except OSError as error:
            raise UserError(f"{folder / prefix} cannot be listed ({error}); check its permissions") from error


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read()
    try:
        return json.loads(text, object_pairs_hook=_without_repeated_keys)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 30]
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON at {found!r} ({error.msg}); "
            "correct it there or download the file again"
        ) from error
    except ValueError as error:
        raise UserError(f"{path}: {error}") from error


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each line's place, for messages, and its object."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            where = f"{path}, line {number}"
            try:
                value = decoder.decode(line)
            except ValueError as error:
                problem = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise UserError(
                    f"{where}: cannot read {line.strip()[:60]!r} ({problem}); write one whole JSON object on each line"
                ) from error
            if not isinstance(value, dict):
                raise UserError(f"{where}: found {reprlib.repr(value)}; write one JSON object on each line")
            yield where, value


def json_field(parent: Any, key: str, kind: type | tuple[type, ...], where: str) -> Any:
    """`parent[key]`, once `parent` is known to be an object and the value to be of the given kind."""
    if not isinstance(parent, dict) or key not in parent:
        found = f"the keys {reprlib.repr(list(parent))}" if isinstance(parent, dict) else reprlib.repr(parent)
        raise UserError(f"{where}: expected an object with {key!r}, found {found}; check the file and the format")
    if not isinstance(parent[key], kind):
        expected = " or ".join(each.__name__ for each in (kind if isinstance(kind, tuple) else (kind,)))
        raise UserError(f"{where}: {key!r} is {reprlib.repr(parent[key])}; give it a value of type {expected}")
    return parent[key]


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # The json module would keep the last value and lose the others without a word.
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, count)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears {count} times in one object; keep one")
    return members
