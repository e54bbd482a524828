"""Which of a user's columns gives which field of a record, and what one row then says."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Span
from datamodules.formats.common.drafts import NO_QUESTION, Draft, as_text
from datamodules.formats.common.lists import as_list
from datamodules.formats.common.rows import Row
from datamodules.formats.common.tables import MissingColumns, column_name, has_columns, read_headerless, read_table
from datamodules.formats.common.times import is_no_time, parse_seconds
from datamodules.formats.table_advice import columns_to_give, holds_spans, refuse_ignored_times

CONTENT = ("caption", "label", "question", "statement", "score", "subtitle", "options")
_PLAIN = (
    *("video", "record_id", "split", "start", "end", "start_frame", "end_frame", "fps", "answer", "answer_index"),
    *CONTENT,
)
# A column called `duration` is mostly the whole video's, so these are read only when asked for.
_ON_REQUEST = ("duration", "span")
_SPAN_COLUMNS = ("timestamp", "timestamps", "span", "spans")
_TIMES = ("start", "end", "duration", "span")
_WITH_SUFFIX = ("caption", "label", "score", "options")
_IGNORED = "-"
_NUMBERS = [str(number) for number in range(1, 1000)]


class Layout:
    """A field is read from the column that `columns` gives it, or else from an unclaimed one of its own name."""

    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._path = path
        given = {
            name.strip().lower(): "" if column == _IGNORED else column_name(column) for name, column in columns.items()
        }
        for name in given:
            if name not in (*_PLAIN, *_ON_REQUEST) and not re.fullmatch(rf"(?:{'|'.join(_WITH_SUFFIX)})\..+", name):
                raise UserError(
                    f"--columns has no field {name!r}; write FIELD=COLUMN with one of "
                    f"{', '.join((*_PLAIN, *_ON_REQUEST))}, or a field such as label.KIND"
                )
        self._given = given
        self._rate = given.pop("fps") if re.fullmatch(r"\d+(?:\.\d+)?", given.get("fps", "")) else None
        unclaimed = {name: name for name in _PLAIN if name not in given and name not in given.values()}
        self._columns = unclaimed | {name: column for name, column in given.items() if column}
        if "video" not in self._columns:
            raise UserError("--columns leaves no column for the video; add video=COLUMN")
        self._is_headerless = self._columns["video"].isdecimal()
        self._required = list(dict.fromkeys([self._columns["video"], *filter(None, given.values())]))
        if not any(name.partition(".")[0] in CONTENT and column for name, column in given.items()):
            names = [name for name in CONTENT if name in unclaimed] or ["caption"]
            self._required.append(
                next((name for name in names if has_columns(path, self._required[0], name)), names[0])
            )
        if self._is_headerless and not set(self._required) <= set(_NUMBERS):
            raise UserError("--columns gives the video by number, so give every field by its column's number, from 1")

    def rows(self) -> Iterator[Row]:
        """Rows whose cells are named by field."""
        rate = {"fps": self._rate} if self._rate else {}
        columns, examined = self._columns, None
        is_told = bool({"start", "start_frame", "span"} & self._given.keys())
        for where, cells in self._stored_rows():
            # The objects of a JSON file need not all have the same keys.
            if not is_told and cells.keys() != examined:
                columns, examined = self._with_times(cells), cells.keys()
            yield Row(where, {name: cells[column] for name, column in columns.items() if column in cells} | rate)

    def _stored_rows(self) -> Iterator[Row]:
        if self._is_headerless:
            last = max(map(int, self._required))
            yield from read_headerless(self._path, _NUMBERS[:last], _NUMBERS[last:])
            return
        try:
            yield from read_table(self._path, self._required, [*self._columns.values(), *_SPAN_COLUMNS])
        except MissingColumns as error:
            if not error.found:
                raise
            wanted = {name: column for name, column in self._columns.items() if column in self._required}
            raise UserError(
                f"{error}, or say which columns to read, as in {columns_to_give(wanted, error.found)}. "
                "The columns of a table with no header go by number, from 1"
            ) from error

    def _with_times(self, cells: Mapping[str, object]) -> dict[str, str]:
        """The column of each field, for rows like this one."""
        if self._columns.get("start") in cells or self._columns.get("start_frame") in cells:
            return self._columns
        unused = {name: value for name, value in cells.items() if name not in self._columns.values()}
        if span := next((name for name in _SPAN_COLUMNS if holds_spans(unused.get(name))), None):
            return self._columns | {"span": span}
        refuse_ignored_times(self._path, unused)
        return self._columns


def add_row(draft: Draft, row: Row, decimal_comma: bool) -> None:
    for part in _one_span_each(row):
        _add(draft, part, decimal_comma)


def _one_span_each(row: Row) -> list[Row]:
    """A row that lists several spans, as a row for each. Its other lists have an item for each span."""
    name = "span" if "span" in row.cells else "start"
    times = as_list(row.cells.get(name))
    if times is None:
        return [row]
    if not times:
        return [Row(row.where, {key: value for key, value in row.cells.items() if key not in _TIMES})]
    if name == "span" and not holds_spans(times[0]):
        return [Row(row.where, row.cells | {name: times})]
    lists = {}
    for key, value in row.cells.items():
        if not key.startswith("options") and (items := _listed(key, value)) is not None:
            if len(items) != len(times):
                raise UserError(
                    f"{row.where}: the {key} lists {len(items)} items and the {name} {len(times)}; give one for each"
                )
            lists[key] = items
    return [
        Row(f"{row.where}, item {index}", row.cells | {key: items[index] for key, items in lists.items()})
        for index in range(len(times))
    ]


def _listed(name: str, value: object) -> list[object] | None:
    items = as_list(value)
    is_text = isinstance(value, str) and name.partition(".")[0] in ("caption", "subtitle", "question", "statement")
    return None if is_text and items and all(isinstance(item, int | float) for item in items) else items  # "[1984]"


def _add(draft: Draft, row: Row, decimal_comma: bool) -> None:
    span = _span(row, decimal_comma)
    content = [name for name in row.cells if name.partition(".")[0] in CONTENT]
    filled = [name for name in content if row.has(name) and row.get(name) != "[]"]
    if not filled:
        draft.drop(row.where, f"the {content[0].partition('.')[0]} is empty")
    for name in filled:
        base, _, kind = name.partition(".")
        if base == "score":
            if not is_no_time(row.get(name)):
                draft.score(row.where, row.number(name, decimal_comma), kind or base, span)
        elif base == "statement":
            draft.statement(row.where, row.get(name), row.truth("answer"), span)
        for text in _texts(row, name) if base in ("caption", "subtitle", "label") else ():
            if base == "caption":
                draft.caption(row.where, text, span, kind=kind or None)
            elif base == "subtitle":
                draft.subtitle(row.where, text, span)
            else:
                draft.label(row.where, Label(Row(row.where, {name: text}).name(name), kind or base), span)
    columns = sorted((name for name in content if name.startswith("options")), key=lambda name: (len(name), name))
    if options := [text for name in columns if name in filled for text in _texts(row, name)]:
        _refuse_gap(row, columns)
        draft.choice(row.where, row.cells.get("question", NO_QUESTION), options, _right_option(row, options), span)
    elif "question" in filled:
        if row.has("answer_index"):
            raise UserError(
                f"{row.where}: found an answer_index and no options; give --columns options.1=COLUMN and so on"
            )
        draft.open_question(row.where, row.get("question"), row.get("answer") if row.has("answer") else None, span)


def _texts(row: Row, name: str) -> list[object]:
    value = row.get(name)
    texts = [value] if (items := _listed(name, value)) is None else items
    if any(isinstance(text, dict) for text in texts):
        raise UserError(f"{row.where}: the {name} is {reprlib.repr(value)}; make it text or a list of texts")
    return texts


def _refuse_gap(row: Row, names: list[str]) -> None:
    filled = [row.has(name) for name in names]
    if row.has("answer_index") and filled != sorted(filled, reverse=True):
        raise UserError(f"{row.where}: {names[filled.index(False)]} is empty, so answer_index is unclear; fill it in")


def _right_option(row: Row, options: list[object]) -> int | None:
    if row.has("answer_index") or not row.has("answer"):
        return row.optional_integer("answer_index")
    texts = [(as_text(option) or "").casefold() for option in options]
    if (answer := (as_text(row.get("answer")) or "").casefold()) not in texts:
        raise UserError(
            f"{row.where}: the answer {row.get('answer')!r} is none of the options; "
            "if it counts them from 0, give its column as answer_index"
        )
    return texts.index(answer)


def _span(row: Row, decimal_comma: bool) -> Span | None:
    if "span" in row.cells:
        return None if is_no_time(row.get("span")) else row.optional_pair("span")
    if "duration" in row.cells and not is_no_time(row.cells.get("start")):
        begins, lasts = (parse_seconds(row.get(name), row.where, decimal_comma) for name in ("start", "duration"))
        return begins, round(begins + lasts, 9)
    names = ("start", "end") if "start" in row.cells or "end" in row.cells else ("start_frame", "end_frame")
    start, end = (row.cells.get(name) for name in names)
    if is_no_time(start) and is_no_time(end):
        return None
    if is_no_time(start) or is_no_time(end):
        found = f"an end, {end!r}, but no start" if is_no_time(start) else f"a start, {start!r}, but no end"
        other = "" if names[1] in row.cells else ". --columns end=COLUMN or duration=COLUMN names another column"
        raise UserError(f"{row.where}: found {found}; give both, or neither for a row about the whole video{other}")
    if names[0] == "start":
        return row.span(decimal_comma=decimal_comma)
    if not row.has("fps") or (fps := row.number("fps", decimal_comma)) <= 0:
        raise UserError(f"{row.where}: frame numbers need the frame rate; give it as --columns fps=30 or in a column")
    if (first := row.integer("start_frame")) < 1:
        raise UserError(f"{row.where}: the start_frame is {first}; count frames from 1, or give times in seconds")
    return (first - 1) / fps, row.integer("end_frame") / fps
