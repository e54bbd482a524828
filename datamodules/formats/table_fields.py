"""Which of a user's columns gives which field of a record, and what one row then says."""

import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Span
from datamodules.formats.common.drafts import NO_QUESTION, Draft, as_text
from datamodules.formats.common.rows import Row
from datamodules.formats.common.tables import column_name, has_columns, read_headerless, read_table
from datamodules.formats.common.times import is_no_time

CONTENT = ("caption", "label", "question", "statement", "score", "subtitle", "options")
_PLAIN = (
    *("video", "record_id", "split", "start", "end", "start_frame", "end_frame", "fps", "answer", "answer_index"),
    *CONTENT,
)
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
            if name not in _PLAIN and not re.fullmatch(rf"(?:{'|'.join(_WITH_SUFFIX)})\..+", name):
                raise UserError(
                    f"--columns has no field {name!r}; write FIELD=COLUMN with one of {', '.join(_PLAIN)}, "
                    "or a field such as label.KIND"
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
        if self._is_headerless:
            last = max(map(int, self._required))
            rows = read_headerless(self._path, _NUMBERS[:last], _NUMBERS[last:])
        else:
            rows = read_table(self._path, self._required, list(self._columns.values()))
        rate = {"fps": self._rate} if self._rate else {}
        for index, (where, cells) in enumerate(rows):
            named = {name: cells[column] for name, column in self._columns.items() if column in cells} | rate
            if index == 0 and not {"start", "start_frame"} & {*named, *self._given}:
                self._refuse_misnamed_times(cells)
            yield Row(where, named)

    def _refuse_misnamed_times(self, names: Collection[str]) -> None:
        """Ignoring `start_time` and `end_time` would quietly make every caption describe its whole video."""
        starts = [name for name in names if re.search(r"(?<![a-z])(start|begin)", name)]
        ends = [name for name in names if re.search(r"(?<![a-z])(end|stop)", name)]
        if starts and ends:
            raise UserError(
                f"{self._path} has the columns {starts[0]!r} and {ends[0]!r}. If they time the rows within the video "
                f"files, rename them to 'start' and 'end' or give --columns start={starts[0]} end={ends[0]}; "
                "if not, give --columns start=- end=-"
            )


def add_row(draft: Draft, row: Row, decimal_comma: bool) -> None:
    span = _span(row, decimal_comma)
    content = [name for name in row.cells if name.partition(".")[0] in CONTENT]
    filled = [name for name in content if row.has(name)]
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
    texts = value if isinstance(value, list) else [value]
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
    names = ("start", "end") if "start" in row.cells or "end" in row.cells else ("start_frame", "end_frame")
    start, end = (row.cells.get(name) for name in names)
    if is_no_time(start) and is_no_time(end):
        return None
    if is_no_time(start) or is_no_time(end):
        found = f"an end, {end!r}, but no start" if is_no_time(start) else f"a start, {start!r}, but no end"
        raise UserError(f"{row.where}: found {found}; give both, or neither for a row about the whole video")
    if names[0] == "start":
        return row.span(decimal_comma=decimal_comma)
    if not row.has("fps") or (fps := row.number("fps", decimal_comma)) <= 0:
        raise UserError(f"{row.where}: frame numbers need the frame rate; give it as --columns fps=30 or in a column")
    if (first := row.integer("start_frame")) < 1:
        raise UserError(f"{row.where}: the start_frame is {first}; count frames from 1, or give times in seconds")
    return (first - 1) / fps, row.integer("end_frame") / fps
