"""Telling from a table's column names what its author meant, in order to say which `--columns` to give."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.formats.common.lists import as_list
from datamodules.formats.common.times import parse_seconds, parse_span

# Names are in lower case by now, so the words of `clipStart` have run together.
_UNIT = r"(?:[_(\[]*(?:time|ts|tc|s|secs?|seconds?|ms|frame|point)[)\]]?)*"
_START = re.compile(rf"(?<!re)start(?!up|er)|begin(?!ner)|onset|^(?:time_?|tc_?)?(?:from|in|offset|t_?[01]){_UNIT}$")
_END = re.compile(rf"(?<![a-z])end|stop|finish|end{_UNIT}$|offset|^(?:time_?|tc_?)?(?:to|until|out|t_?[12]){_UNIT}$")
_LENGTH = re.compile(r"duration|length|(?<![a-z])(?:dur|len)(?![a-z])")
_SPAN = re.compile(r"time|span|segment|window|interval|range|moment|^ts$|^clips?$")
_LIKELY = {
    "video": re.compile(r"file|path|video|clip|^(?:vid|id|name)$|_id$"),
    "caption": re.compile(r"^cap|caption|text|sentence|desc|title|prompt"),
}


def refuse_ignored_times(path: Path, cells: Mapping[str, object]) -> None:
    """Ignoring these columns would quietly make every caption describe its whole video."""
    start = _first(_START, cells)
    others = [name for name in cells if name != start]
    end, length = _first(_END, others), _first(_LENGTH, others)
    span = next((name for name in cells if _SPAN.search(name) and holds_spans(cells[name])), None)
    if start and end:
        fields = {"start_frame": start, "end_frame": end} if "frame" in start else {"start": start, "end": end}
    elif start and length:
        fields = {"start": start, "duration": length}
    elif span:
        fields = {"span": span}
    elif start and "start" in start and _is_time(cells[start]):
        raise UserError(
            f"{path} has the column {start!r}. If it times the rows within the video files, give "
            f"--columns {_pairs({'start': start})} end=COLUMN; if not, give --columns start=- end=-"
        )
    else:
        return
    raise UserError(
        f"{path} has times in {' and '.join(map(repr, fields.values()))}. If they time the rows within the video "
        f"files, rename them to 'start' and 'end', in seconds, or give --columns {_pairs(fields)}; "
        "if not, give --columns start=- end=-"
    )


def holds_spans(value: object) -> bool:
    """Whether a cell is a span, or a list of them."""
    items = as_list(value)
    try:
        parse_span(items[0] if items and isinstance(items[0], list) else items or value, "")
    except UserError:
        return False
    return True


def columns_to_give(wanted: Mapping[str, str], found: Sequence[str]) -> str:
    """A `--columns` for a table that has the columns `found`, where these fields were sought in `wanted`."""
    fields, unused = {}, [name for name in found if name not in wanted.values()]
    for field, column in wanted.items():
        if column not in found:
            column = (field in _LIKELY and _first(_LIKELY[field], unused)) or "COLUMN"
            unused = [name for name in unused if name != column]
        if column != field:
            fields[field] = column
    return f"--columns {_pairs(fields)}"


def _first(pattern: re.Pattern[str], names: Iterable[str]) -> str | None:
    return next(filter(pattern.search, names), None)


def _pairs(fields: Mapping[str, str]) -> str:
    return shlex.join(f"{field}={column}" for field, column in fields.items())


def _is_time(value: object) -> bool:
    try:
        parse_seconds(value, "")
    except UserError:
        return False
    return True
