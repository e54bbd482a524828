"""A table's row or a JSON object, whose values are checked as they are taken."""

import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.core.errors import UserError
from datamodules.core.record import Span
from datamodules.formats.common.files import content_suffix, read_json, read_json_lines, read_lines, stream_json
from datamodules.formats.common.times import is_no_time, parse_number, parse_seconds, parse_span

_INTEGER = re.compile(r"(-?\d{1,18})(?:[.,]0{0,2})?")  # Not 1,000, which may be a thousand.


class Row(NamedTuple):
    where: str
    """The file and line, to open a message with."""
    cells: Any
    """Values by key or by lower-case column name. From JSON it may be anything, which `get` refuses."""

    def get(self, key: str, kind: type | tuple[type, ...] = object) -> Any:
        if not isinstance(self.cells, dict) or key not in self.cells:
            is_object = isinstance(self.cells, dict)
            found = f"the keys {reprlib.repr(list(self.cells))}" if is_object else reprlib.repr(self.cells)
            raise UserError(
                f"{self.where}: expected an object with {key!r}, found {found}; check the file and the format"
            )
        if not isinstance(value := self.cells[key], kind):
            expected = " or ".join(each.__name__ for each in (kind if isinstance(kind, tuple) else (kind,)))
            raise UserError(f"{self.where}: {key!r} is {reprlib.repr(value)}; give it a value of type {expected}")
        return value

    def has(self, key: str) -> bool:
        """Whether the value is there and not blank."""
        value = self.cells.get(key) if isinstance(self.cells, dict) else None
        return value is not None and value == value and value != [] and bool(str(value).strip())

    def name(self, key: str) -> str:
        """An id or a class name."""
        if not self.has(key):
            self.get(key)
            raise UserError(f"{self.where}: the {key} is empty; fill it in or remove the entry")
        value = self.get(key, (str, int, float))
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip()

    def optional_name(self, key: str) -> str | None:
        return self.name(key) if self.has(key) else None

    def integer(self, key: str) -> int:
        if not (digits := _INTEGER.fullmatch(str(self.get(key)).strip())):
            raise UserError(f"{self.where}: the {key} is {reprlib.repr(self.get(key))}; write a whole number")
        return int(digits[1])

    def optional_integer(self, key: str) -> int | None:
        return self.integer(key) if self.has(key) else None

    def number(self, key: str, decimal_comma: bool = False) -> float:
        return parse_number(self.get(key), f"{self.where}, {key}", decimal_comma)

    def truth(self, key: str) -> bool | None:
        if not self.has(key):
            return None
        spelling = str(self.get(key)).strip().lower().removesuffix(".0")
        if spelling not in ("1", "true", "yes", "0", "false", "no"):
            raise UserError(f"{self.where}: the {key} is {reprlib.repr(self.get(key))}; write true or false")
        return spelling in ("1", "true", "yes")

    def span(self, start: str = "start", end: str = "end", decimal_comma: bool = False) -> Span:
        return (
            parse_seconds(self.get(start), self.where, decimal_comma),
            parse_seconds(self.get(end), self.where, decimal_comma),
        )

    def pair(self, key: str) -> Span:
        """A span written as one value."""
        return parse_span(self.get(key), self.where)

    def optional_pair(self, key: str) -> Span | None:
        """TVQA writes `NaN-NaN` for no span."""
        if not self.has(key):
            return None
        value = self.get(key)
        return (
            None
            if all(map(is_no_time, value if isinstance(value, list) else str(value).split("-")))
            else self.pair(key)
        )

    def rows(self, key: str) -> Iterator["Row"]:
        return (Row(f"{self.where}, {key}[{index}]", value) for index, value in enumerate(self.get(key, list)))

    def members(self, key: str) -> Iterator[tuple[str, "Row"]]:
        """The entries of an object that is keyed by video id."""
        return (_member(self.where, name, value) for name, value in self.get(key, dict).items())


def read_document(path: Path) -> Row:
    return Row(str(path), read_json(path))


def read_members(path: Path) -> Iterator[tuple[str, Row]]:
    """The entries of a JSON object that is keyed by video id, one at a time."""
    return (_member(str(path), name, value) for name, value in stream_json(path, dict))


def read_entries(path: Path) -> Iterator[Row]:
    """The entries of a JSON list, or of JSON Lines, one at a time."""
    if content_suffix(path) in (".jsonl", ".ndjson"):
        return (Row(*line) for line in read_json_lines(path))
    return (Row(f"{path}, entry {index}", value) for index, value in stream_json(path, list))


def read_matches(path: Path, pattern: str, example: str) -> Iterator[Row]:
    """Each line's named groups."""
    for where, line in read_lines(path):
        if not (match := re.fullmatch(pattern, line)):
            raise UserError(f"{where}: cannot read {line[:80]!r}; write it like {example!r}, or check the format")
        yield Row(where, match.groupdict())


def _member(where: str, name: str, value: object) -> tuple[str, Row]:
    if not name.strip():
        raise UserError(f"{where}: an entry has an empty id; give it its video's id")
    return name.strip(), Row(f"{where}, video {name!r}", value)
