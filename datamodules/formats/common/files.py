"""Text and JSON files, plain or gzipped, with their faults reported as a user's mistakes."""

import gzip
import io
import json
import os
import re
import reprlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from datamodules.core.errors import UserError

_CHUNK_CHARACTERS = 2**20
LONGEST_ENTRY = 64_000_000
_NOT_SPACE = re.compile(r"\S")


def content_suffix(path: Path) -> str:
    """The lower-case extension that tells what a file holds: `.json` for both `a.JSON` and `a.json.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    if path.is_dir():
        raise UserError(f"{path} is a folder; name the annotation file itself")
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as stored:
            # The standard library's one call that honours a byte order mark. Text without one is UTF-8.
            yield io.TextIOWrapper(stored, json.detect_encoding(stored.peek(4)))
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
        raise _invalid_json(f"{path}, line {error.lineno}, column {error.colno}", error) from error
    except (ValueError, RecursionError) as error:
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
            except (ValueError, RecursionError) as error:
                problem = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise UserError(
                    f"{where}: cannot read {line.strip()[:60]!r} ({problem}); write one whole JSON object on each line"
                ) from error
            if not isinstance(value, dict):
                raise UserError(f"{where}: found {reprlib.repr(value)}; write one JSON object on each line")
            yield where, value


def opens_with_list(path: Path) -> bool:
    with open_text(path) as file:
        return file.read(_CHUNK_CHARACTERS).lstrip().startswith("[")


def stream_json(path: Path, kind: type[dict[str, Any]] | type[list[Any]]) -> Iterator[tuple[Any, Any]]:
    """Yield each key or index of a JSON object or list with its value, holding a few entries at a time.

    ijson refuses NaN, which Python writes for a blank caption. It and json-stream pass over a repeated key in silence.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    opening, closing = "{}" if kind is dict else "[]"

    def entry_at(text: str, position: int) -> tuple[str | None, Any, str, int]:
        key = None
        if kind is dict:
            key, position = decoder.raw_decode(text, _after(text, position, '"') - 1)
            position = _after(text, position, ":")
        value, position = decoder.raw_decode(text, _skip_space(text, position))
        position = _after(text, position, "," + closing)
        return key, value, text[position - 1], position

    with open_text(path) as file:
        text, lines_before, seen, count = file.read(_CHUNK_CHARACTERS), 0, set(), 0
        position = _skip_space(text, 0) + 1
        if text[position - 1 : position] != opening:
            shape = "object keyed by video id" if kind is dict else "list"
            raise UserError(f"{path} is not a JSON {shape}: it opens with {text[:30]!r}; check the file and the format")
        is_closed = text.startswith(closing, _skip_space(text, position))
        position = _after(text, position, closing) if is_closed else position
        while not is_closed:
            entries = []
            try:
                while not is_closed:
                    key, value, mark, position = entry_at(text, position)
                    if key in seen:
                        raise ValueError(f"the key {key!r} appears 2 times or more in one object; keep one")
                    if key is not None:
                        seen.add(key)
                    entries.append((count if key is None else key, value))
                    count, is_closed = count + 1, mark == closing
            except json.JSONDecodeError as error:
                # The entry is either cut by the end of what has been read, or wrong.
                held = len(text) - position
                if held > LONGEST_ENTRY or not (more := file.read(max(held, _CHUNK_CHARACTERS))):
                    limit = f", or an entry is over {LONGEST_ENTRY:,} characters" if held > LONGEST_ENTRY else ""
                    raise _invalid_json(f"{path}, line {lines_before + error.lineno}", error, limit) from error
                lines_before += text.count("\n", 0, position)
                text, position = text[position:] + more, 0
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}: {error}") from error
            yield from entries
        if rest := (text[position:] + file.read(_CHUNK_CHARACTERS)).strip():
            raise UserError(
                f"{path} goes on with {rest[:30]!r} after its JSON ends; if it is JSON Lines, name it .jsonl"
            )


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the place and the stripped text of each line that is neither blank nor a `#` comment."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if (text := line.strip()) and not is_comment(text):
                yield f"{path}, line {number}", text


def is_comment(line: str) -> bool:
    return line == "#" or line.startswith("# ")  # With the space, since a file's name may start with #.


def _skip_space(text: str, position: int) -> int:
    return found.start() if (found := _NOT_SPACE.search(text, position)) else len(text)


def _after(text: str, position: int, marks: str) -> int:
    position = _skip_space(text, position)
    if position == len(text) or text[position] not in marks:
        raise json.JSONDecodeError(f"Expecting {' or '.join(map(repr, marks))}", text, position)
    return position + 1


def _invalid_json(where: str, error: json.JSONDecodeError, other_cause: str = "") -> UserError:
    return UserError(
        f"{where}: not valid JSON at {error.doc[error.pos : error.pos + 30]!r} ({error.msg}){other_cause}; "
        "correct it there or download the file again"
    )


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # The json module would keep the last value and lose the others without a word.
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, count)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears {count} times in one object; keep one")
    return members
