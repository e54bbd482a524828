"""Times, as seconds or as a clock shows them."""

import math
import re
from collections.abc import Iterable
from datetime import time, timedelta
from decimal import Decimal

from datamodules.errors import UserError

_CLOCK = re.compile(r"(?:(\d+):([0-5]?\d)|(\d+)):([0-5]?\d(?:[.,]\d+)?)")
_DECIMAL = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?")
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPS_AND_FRACTION = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
_SPACED_GROUPS = re.compile(r"[1-9]\d{0,2}(?:\s\d{3})+(?:[.,]\d+)?")
_UNIT = re.compile(r"(?<=\d)\s*(?:s|secs?|seconds?)$")
_SPELLINGS_OF_NOTHING = {"", "na", "n/a", "#n/a", "nan", "none", "null"}


def parse_seconds(value: object, where: str, decimal_comma: bool = False) -> float:
    """Read `62.5`, `62,5`, `1:02.5` or `00:01:02,500`. `decimal_comma` says that `1,500` is known to mean 1.5."""
    seconds = math.nan
    if isinstance(value, str):
        seconds = _parse_text(value, where, decimal_comma)
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        seconds = float(value)
    elif isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, time):
        seconds = _parse_text(value.isoformat(), where, decimal_comma)
    if not math.isfinite(seconds):
        raise UserError(f"{where}: {value!r} is not a time; write seconds (62.5) or a clock time (1:02.5, 0:01:02.5)")
    return seconds


def is_no_time(value: object) -> bool:
    """Whether a cell is blank, or holds what a data tool writes for a blank."""
    return str(value).strip().lower() in _SPELLINGS_OF_NOTHING


def uses_decimal_comma(values: Iterable[object]) -> bool:
    """Whether some time, such as `2,5`, proves that the comma is the decimal mark, and none proves the opposite."""
    marks = {
        mark
        for value in values
        if isinstance(value, str) and _DECIMAL.fullmatch(value) and not _ONE_GROUP.fullmatch(value)
        for mark in ".,"
        if mark in value
    }
    return marks == {","}


def _parse_text(value: str, where: str, decimal_comma: bool) -> float:
    text = _UNIT.sub("", value.strip().lower())
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, lone_minutes, seconds = clock.groups("0")
        whole_minutes = 60 * int(hours) + int(minutes) + int(lone_minutes)
        # Decimal, so that 1:02.1 gives the same float as 62.1.
        return float(60 * whole_minutes + Decimal(seconds.replace(",", ".")))
    if _SPACED_GROUPS.fullmatch(text):
        return float("".join(text.split()).replace(",", "."))
    if grouped := _GROUPS_AND_FRACTION.fullmatch(text):
        return float(text.replace(grouped[1], "").replace(",", "."))
    if (grouped := _ONE_GROUP.fullmatch(text)) and grouped[1] != ("," if decimal_comma else "."):
        whole, fraction = text.split(grouped[1])
        raise UserError(
            f"{where}: {value!r} could be {whole}.{fraction} or {whole}{fraction} seconds; "
            "write every time with a decimal point and no thousands separator"
        )
    return float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else math.nan
