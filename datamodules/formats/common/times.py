"""Times, as seconds or as a clock shows them."""

import math
import re
import reprlib
from collections.abc import Iterable
from datetime import time, timedelta
from decimal import Decimal

from datamodules.core.errors import UserError
from datamodules.core.record import Span

_CLOCK = re.compile(r"(?:(\d+):([0-5]?\d)|(\d+)):([0-5]?\d(?:[.,]\d+)?)")
_DECIMAL = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?")
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPS_AND_FRACTION = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
_SPACED_GROUPS = re.compile(r"[1-9]\d{0,2}(?:\s\d{3})+(?:[.,]\d+)?")
_UNIT = re.compile(r"(?<=\d)\s*(?:s|secs?|seconds?)$")
_PAIR = re.compile(r"\[([^:]+):([^:]+)\]|([^-]+)-([^-]+)")
_SPELLINGS_OF_NOTHING = {"", "na", "n/a", "#n/a", "nan", "none", "null"}


def parse_seconds(value: object, where: str, decimal_comma: bool = False) -> float:
    """Read `62.5`, `62,5`, `1:02.5` or `00:01:02,500`. `decimal_comma` says that `1,500` is known to mean 1.5."""
    seconds = math.nan
    if type(value) is float:  # Nearly all of HowTo100M's 272 million times.
        seconds = value
    elif isinstance(value, str):
        seconds = _parse_text(value, where, decimal_comma)
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        seconds = float(Decimal(value))  # Infinite, where a huge integer would overflow.
    elif isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, time):
        seconds = _parse_text(value.isoformat(), where, decimal_comma)
    if not math.isfinite(seconds):
        raise UserError(f"{where}: {value!r} is not a time; write seconds (62.5) or a clock time (1:02.5, 0:01:02.5)")
    return seconds


def parse_span(value: object, where: str) -> Span:
    """Read a list of two times, `1.5-4` or `[1.5:4]`."""
    times = value
    if isinstance(value, str) and (written := _PAIR.fullmatch(value.strip())):
        times = [time for time in written.groups() if time]
    if not isinstance(times, list) or len(times) != 2:
        raise UserError(f"{where}: {reprlib.repr(value)} is not a span; give its start and its end")
    return parse_seconds(times[0], where), parse_seconds(times[1], where)


def parse_number(value: object, where: str, decimal_comma: bool = False) -> float:
    """Read a number that is not a time, with the same care for decimal marks."""
    number = _parse_decimal(str(value).strip().lower().replace("\N{MINUS SIGN}", "-"), where, decimal_comma, "")
    if not math.isfinite(number):
        raise UserError(f"{where}: {reprlib.repr(value)} is not a number; write one such as 2.5")
    return number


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
    return _parse_decimal(text, where, decimal_comma, " seconds")


def _parse_decimal(text: str, where: str, decimal_comma: bool, unit: str) -> float:
    if _SPACED_GROUPS.fullmatch(text):
        return float("".join(text.split()).replace(",", "."))
    if grouped := _GROUPS_AND_FRACTION.fullmatch(text):
        return float(text.replace(grouped[1], "").replace(",", "."))
    if (grouped := _ONE_GROUP.fullmatch(text)) and grouped[1] != ("," if decimal_comma else "."):
        whole, fraction = text.split(grouped[1])
        raise UserError(
            f"{where}: {text!r} could be {whole}.{fraction} or {whole}{fraction}{unit}; "
            "write every number with a decimal point and no thousands separator"
        )
    return float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else math.nan
