"""Tables with named columns: delimited text, JSON Lines, JSON lists and Parquet."""

import csv
import logging
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.formats.common.files import (
    LONGEST_ENTRY,
    content_suffix,
    is_comment,
    open_text,
    opens_with_list,
    read_json_lines,
    read_lines,
    stream_json,
)
from datamodules.formats.common.rows import Row

_log = logging.getLogger(__name__)

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ENTRY))  # It has no limit for each reader.

_DELIMITERS = ",\t;|"
_NO_CELL = re.compile(r"(?:sep=)?[,\t;|]*")
_ONE_CELL = re.compile(r'(?:"[^"]*"|[^,\t;|]*)[,\t;|]*')
_HEADER_SEARCH_LINES = 100
_LONGEST_HEADER = 100_000
_SPREADSHEET_SUFFIXES = {".xlsx", ".xls", ".ods", ".numbers"}


class MissingColumns(UserError):
    """The table lacks a column that was asked for, and may be of another layout."""

    def __init__(self, message: str, found: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.found = found
        """The columns that it seems to have."""


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of a table of any kind, which the extension tells. Each row has the required columns."""
    suffix = content_suffix(path)
    if suffix in _SPREADSHEET_SUFFIXES:
        raise UserError(f"{path} is a spreadsheet; save it as CSV in UTF-8")
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, required, optional)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_objects(path, required, optional)
    return read_delimited(path, required, optional)


def read_delimited(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows under the first line that names the required columns. That line also settles the delimiter."""
    title_lines, delimiter = _find_header(path, required)
    lines = read_cells(path, delimiter, skip_lines=title_lines)
    where, header = next(lines)
    names = _column_names(header, required, optional, where)
    while not names[-1]:
        names.pop()
    fewest_cells = max(map(names.index, required)) + 1
    # Files joined with `cat` repeat the header.
    for where, cells in _noting_widths((line for line in lines if line[1] != header), path, delimiter):
        if len(cells) < fewest_cells or any(cells[len(names) :]):
            raise _misfit(where, cells, delimiter, f"the header's {len(names)} columns")
        yield Row(where, dict(zip(names, cells + [""] * len(names), strict=False)))


def read_headerless(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), is_ragged: bool = False
) -> Iterator[Row]:
    """The rows of a table whose columns are known by their order. The first row settles the delimiter and the width."""
    names = [*required, *optional]
    columns = f"the columns {', '.join(required)}"
    opening = list(islice(read_lines(path), _HEADER_SEARCH_LINES))
    # A title, an empty row or a `sep=;` line has one cell at most. In two columns, so has a row with a blank.
    title = _ONE_CELL if len(required) > 2 else _NO_CELL
    where, line = next((found for found in opening if not title.fullmatch(found[1])), (*opening, (None, ""))[0])
    if where is None:
        return
    # A tab or semicolon that gives enough cells is the delimiter, whatever commas the text and the numbers hold.
    cut = ((mark, next(csv.reader([line[:LONGEST_ENTRY]], delimiter=mark, skipinitialspace=True))) for mark in "\t;|,")
    delimiter, first = next((found for found in cut if len(required) <= len(found[1])), (",", None))
    if first is None:
        raise _misfit(where, [line], delimiter, columns)
    width = len(names) if is_ragged else min(len(first), len(names))
    lines_above = int(where.rpartition(" ")[2]) - 1
    # Files joined with `cat` repeat their comments.
    lines = (line for line in read_cells(path, delimiter, lines_above) if not is_comment(line[1][0]))
    for where, cells in lines if is_ragged else _noting_widths(lines, path, delimiter):
        if len(cells) < len(required) or any(cells[width:]):
            raise _misfit(where, cells, delimiter, columns)
        yield Row(where, dict(zip(names, cells, strict=False)))


def has_columns(path: Path, *names: str) -> bool:
    try:
        next(read_table(path, names), None)
    except MissingColumns:
        return False
    return True


def read_cells(path: Path, delimiter: str, skip_lines: int = 0) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the stripped cells of each row that is not empty. Suits files without a header."""
    literal_quotes = delimiter == "\t" and not _has_valid_quoting(path, skip_lines)
    with open_text(path) as file:
        reader = csv.reader(
            islice(file, skip_lines, None),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if literal_quotes else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=True,
        )
        number = skip_lines + 1
        try:
            for raw_cells in reader:
                cells = [cell.strip() for cell in raw_cells]
                if any(cells):
                    yield f"{path}, line {number}", cells
                number = skip_lines + reader.line_num + 1
        except csv.Error as error:
            too_long = f", or a cell is over {LONGEST_ENTRY:,} characters" * ("field limit" in str(error))
            raise UserError(
                f"{path}, line {number}: a quoted cell is not closed properly{too_long} ({error}); "
                'end it with " right before the delimiter, and write a quote inside it as ""'
            ) from error


def _noting_widths(
    lines: Iterable[tuple[str, list[str]]], path: Path, delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    """Some programs leave off a row's empty last cells. An unquoted delimiter looks the same, and cuts a text."""
    counts: Counter[int] = Counter()
    examples: dict[int, str] = {}
    for where, cells in lines:
        counts[len(cells)] += 1
        examples.setdefault(len(cells), where)
        yield where, cells
    if len(counts) > 1:
        widths = "; ".join(
            f"{counts[width]} with {width} cells, such as {examples[width].rpartition(', ')[2]}"
            for width in sorted(counts, reverse=True)[:5]
        )
        _warn_once(
            f"the rows of {path} differ in width ({widths}). If a text holds {delimiter!r}, it has been cut there; "
            "put double quotes around it"
        )


@lru_cache(maxsize=100)
def _warn_once(message: str) -> None:
    """A table is read several times over."""
    _log.warning("%s", message)


def _misfit(where: str, cells: list[str], delimiter: str, columns: str) -> UserError:
    return UserError(
        f"{where}: {delimiter.join(cells)[:80]!r} does not fit {columns}; "
        f"give each column one cell, and put double quotes around text that holds {delimiter!r}"
    )


def _has_valid_quoting(path: Path, skip_lines: int) -> bool:
    """Spreadsheets quote tab-separated cells as in CSV, while scripts join them with tabs and leave quotes as text."""
    with open_text(path) as file:
        rows = csv.reader(islice(file, skip_lines, None), delimiter="\t", skipinitialspace=True, strict=True)
        try:
            # Such a cell is whole rows, caught between two stray quotes.
            return not any("\n" in cell and "\t" in cell for row in rows for cell in row)
        except csv.Error:
            return False


def _find_header(path: Path, required: Sequence[str]) -> tuple[int, str]:
    """By the names that it must hold. csv.Sniffer and CleverCSV go by statistics, and fail on a title above it."""
    with open_text(path) as file:
        lines = [line[:_LONGEST_HEADER].strip("\n") for line in islice(file, _HEADER_SEARCH_LINES)]
    closest, columns, best = "", [], (-1, False)
    for index, line in enumerate(lines):
        cuts = (next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS)
        for delimiter, cells in zip(_DELIMITERS, cuts, strict=True):
            names = list(filter(None, map(column_name, cells)))
            matches = len(set(names).intersection(required))
            if matches == len(required):
                return index, delimiter
            if names and (likeness := (matches, len(names) > 1)) > best:
                closest, columns, best = line, names, likeness
    found = f"the closest line is {closest[:120]!r}" if closest else "it is empty"
    raise MissingColumns(
        f"{path} has no header that names the columns {', '.join(required)} ({found}); add or rename them", columns
    )


def _read_objects(path: Path, required: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    entries = ((f"{path}, entry {index}", value) for index, value in stream_json(path, list))
    for where, members in entries if opens_with_list(path) else read_json_lines(path):
        if not isinstance(members, dict):
            raise UserError(f"{where}: found {reprlib.repr(members)}; make each entry of the list a JSON object")
        yield Row(where, dict(zip(_column_names(members, required, optional, where), members.values(), strict=True)))


def _read_parquet(path: Path, required: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            stored = file.schema_arrow.names
            names = dict(zip(stored, _column_names(stored, required, optional, str(path)), strict=True))
            # Other columns can be huge (embeddings, video bytes), so rows get their names but not their values.
            unread = dict.fromkeys(names.values())
            batches = file.iter_batches(columns=[name for name in stored if names[name] in (*required, *optional)])
            for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if any(value not in (None, "") for value in values.values()):
                    yield Row(f"{path}, row {number}", unread | {names[name]: values[name] for name in values})
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}); name one complete Parquet file") from error


def _column_names(header: Iterable[str], required: Sequence[str], optional: Sequence[str], where: str) -> list[str]:
    names = [column_name(name) for name in header]
    for name in (*required, *optional):
        if names.count(name) > 1:
            raise UserError(f"{where}: the column {name!r} appears {names.count(name)} times; keep one")
        if name in required and name not in names:
            raise MissingColumns(f"{where}: no {name!r} among the columns {names}; add it or rename one", names)
    return names


def column_name(name: str) -> str:
    return "_".join(name.lower().split())
