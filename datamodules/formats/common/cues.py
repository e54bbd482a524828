"""WebVTT and SubRip files, with YouTube's rolling captions reduced to each spoken line once."""

import html
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Span
from datamodules.formats.common.files import open_text
from datamodules.formats.common.times import parse_seconds

_log = logging.getLogger(__name__)

# Also matches damaged timing lines, which would otherwise pass for the previous cue's text.
_MEANT_AS_TIMING = re.compile(r"\s*(?:\S*\d\S*\s*-->|.*-->\s*\d+:\d|[\d:]+:\d\d[.,]\d{3}(?:\W+\d+:\d|\W*$))")
_TIMING = re.compile(r"\s*(\S*:\S+?)\s*-->\s*(\S*:\S+)")
_VTT_BLOCK = re.compile(r"^[ \t]*\n(?:NOTE|STYLE|REGION)(?=\s).*(?:\n(?!.*-->).*\S.*)*", re.MULTILINE)
_WORD_TIME = re.compile(r"<\d+:[\d:.]+>")
_MARKUP = re.compile(rf"{_WORD_TIME.pattern}|</?[A-Za-z][^<>]*>|\{{\\[^{{}}]*\}}")
_LINE_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w+;")
_DIRECTION_MARKS = re.compile("[\u200e\u200f]")
_LONGEST_HOLD_SECONDS = 0.015


@dataclass(slots=True)
class _Cue:
    where: str
    start: float
    end: float
    lines: list[str]
    opens_with_word_times: bool


def read_cues(path: Path, add: Callable[[str, object, Span], None]) -> None:
    """Give `add` each cue's place, text and span."""
    cues = _parse(path)
    if not cues:
        _log.warning("%s holds no cues, so its video gets no text from it", path)
    for cue in _unroll(cues) if _is_rolling(cues) else cues:
        add(cue.where, " ".join(cue.lines), (cue.start, cue.end))


def _parse(path: Path) -> list[_Cue]:
    """Cut the file at its timing lines. Blank lines are no guide: real files omit them, and have them inside cues."""
    with open_text(path) as file:
        text = file.read()
    is_vtt = text.lstrip().startswith("WEBVTT")
    if is_vtt:
        text = _VTT_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text)
    lines = text.split("\n")
    timings = [index for index, line in enumerate(lines) if _MEANT_AS_TIMING.match(line)]
    if not timings and not is_vtt and text.strip():
        raise UserError(f"{path} has no timing line such as 00:00:01,000 --> 00:00:02,500; save it as SRT or WebVTT")

    cues = []
    for index, next_index in pairwise([*timings, len(lines)]):
        where = f"{path}, line {index + 1}"
        timing = _TIMING.match(lines[index])
        if not timing:
            raise UserError(f"{where}: cannot read the timing {lines[index]!r}; write 00:00:01.000 --> 00:00:02.500")
        body = lines[index + 1 : next_index]
        if next_index < len(lines) and _ends_with_cue_name(body, is_vtt):
            body.pop()
        shown = [(line, plain) for line in body if (plain := _plain_text(line))]
        start, end = parse_seconds(timing[1], where), parse_seconds(timing[2], where)
        has_word_times = bool(shown and _WORD_TIME.search(shown[0][0]))
        cues.append(_Cue(where, start, end, [plain for _, plain in shown], has_word_times))
    return cues


def _ends_with_cue_name(body: list[str], is_vtt: bool) -> bool:
    """Whether the line just above the next timing line is that cue's number or name."""
    stands_alone = len(body) > 1 and not body[-2].strip()
    return stands_alone if is_vtt else bool(body) and body[-1].strip().isdecimal()


def _plain_text(line: str) -> str:
    text = _MARKUP.sub("", _LINE_BREAK.sub(" ", line))
    # On the whole line, `html.unescape` would also take the "&not" out of "Q&notes".
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return " ".join(_DIRECTION_MARKS.sub("", text).split())


def _is_rolling(cues: list[_Cue]) -> bool:
    """A repeated line alone proves nothing, since people repeat themselves. It must come with YouTube's marks."""
    repeats = [cue for before, cue in pairwise(cues) if cue.lines and cue.lines[:1] == before.lines[-1:]]
    if any(0 < cue.end - cue.start < _LONGEST_HOLD_SECONDS for cue in repeats):
        return True
    # The older style has word times but no 10 ms cues.
    return any(cue.opens_with_word_times for cue in cues) and any(
        len(cue.lines) > 1 and not cue.opens_with_word_times for cue in repeats
    )


def _unroll(cues: list[_Cue]) -> list[_Cue]:
    """Keep each line from the cue that brings it in until another line follows it."""
    spoken: list[_Cue] = []
    on_screen: list[str] = []
    for cue in cues:
        is_carried_over = cue.lines[:1] == on_screen[-1:] and not cue.opens_with_word_times
        new_lines = cue.lines[1:] if is_carried_over else cue.lines
        if new_lines:
            spoken.append(replace(cue, lines=new_lines))
        elif cue.lines:
            spoken[-1].end = max(spoken[-1].end, cue.end)
        on_screen = cue.lines
    return spoken
