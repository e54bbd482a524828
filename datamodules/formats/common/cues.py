"""WebVTT and SubRip files, with each spoken line once, however often the file shows it."""

import html
import logging
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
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
_VTT_HEADER = re.compile(r"^WEBVTT(?!\S).*(?:\n(?!.*-->).*\S.*)*", re.MULTILINE)
_CLOCK_MAP = re.compile(r"X-TIMESTAMP-MAP=(?=.*MPEGTS:(\d+))(?=.*LOCAL:([\d:.]+))")
_HIGHLIGHT_END = re.compile(r"</(?:[ubic]|font|span)>", re.IGNORECASE)
_WORD_TIME = re.compile(r"<\d+:[\d:.]+>")
_MARKUP = re.compile(rf"{_WORD_TIME.pattern}|</?[A-Za-z][^<>]*>|\{{\\[^{{}}]*\}}")
_LINE_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w+;")
_DIRECTION_MARKS = re.compile("[\u200e\u200f]")
_LONGEST_HOLD_SECONDS = 0.015
_TOUCHING_SECONDS = 0.05
_MPEG_TICKS_A_SECOND, _MPEG_CLOCK_TICKS = 90_000, 2**33


@dataclass(slots=True)
class _Cue:
    where: str
    start: float
    end: float
    lines: list[str]
    opens_with_word_times: bool
    lit: int
    """How far into the text a highlight reaches, or 0."""
    segment: int
    """Which of several joined files it comes from."""

    @property
    def text(self) -> str:
        return " ".join(self.lines)


def read_cues(path: Path, add: Callable[[str, object, Span], None]) -> None:
    """Give `add` each cue's place, text and span."""
    cues = _parse(path)
    if not cues:
        _log.warning("%s holds no cues, so its video gets no text from it", path)
    _add_spoken(cues, add)


def add_cues(shown: Iterable[tuple[str, str, Span]], add: Callable[[str, object, Span], None]) -> None:
    """As `read_cues`, given each cue's place, text with markup, and span."""
    _add_spoken([_cue(where, text.split("\n"), span) for where, text, span in shown], add)


def _add_spoken(cues: list[_Cue], add: Callable[[str, object, Span], None]) -> None:
    cues = _without_copies(cues)
    if not any(cue.opens_with_word_times for cue in cues):  # YouTube's tags mark no progress.
        cues = _join_highlights(cues)
    for cue in _unroll(cues) if _is_rolling(cues) else cues:
        add(cue.where, cue.text, (cue.start, cue.end))


def _cue(where: str, body: list[str], span: Span, segment: int = 0) -> _Cue:
    shown = [(line, plain) for line in body if (plain := _plain_text(line))]
    has_word_times = bool(shown and _WORD_TIME.search(shown[0][0]))
    before, *highlighted = _HIGHLIGHT_END.split(" ".join(body), maxsplit=1)
    lit = len(_plain_text(before)) if highlighted else 0
    return _Cue(where, *span, [plain for _, plain in shown], has_word_times, lit, segment)


def _parse(path: Path) -> list[_Cue]:
    """Cut the file at its timing lines. Blank lines are no guide: real files omit them, and have them inside cues."""
    with open_text(path) as file:
        text = file.read().replace("\ufeff", "")  # Joined files have a byte order mark each.
    is_vtt = text.lstrip().startswith("WEBVTT")
    shifts = _segment_shifts(text, path)
    for block in (_VTT_HEADER, _VTT_BLOCK) if is_vtt else ():
        text = block.sub(lambda found: "\n" * found[0].count("\n"), text)
    lines = text.split("\n")
    timings = [index for index, line in enumerate(lines) if _MEANT_AS_TIMING.match(line)]
    if not timings and not is_vtt and text.strip():
        raise UserError(f"{path} has no timing line such as 00:00:01,000 --> 00:00:02,500; save it as SRT or WebVTT")

    cues, first_lines = [], list(shifts)
    for index, next_index in pairwise([*timings, len(lines)]):
        where = f"{path}, line {index + 1}"
        timing = _TIMING.match(lines[index])
        if not timing:
            raise UserError(f"{where}: cannot read the timing {lines[index]!r}; write 00:00:01.000 --> 00:00:02.500")
        body = lines[index + 1 : next_index]
        if next_index < len(lines) and _ends_with_cue_name(body, is_vtt):
            body.pop()
        start, end = parse_seconds(timing[1], where), parse_seconds(timing[2], where)
        segment = first_lines[bisect_right(first_lines, index) - 1]
        if shift := shifts[segment]:
            start, end = round(start + shift, 3), round(end + shift, 3)
        cues.append(_cue(where, body, (start, end), segment))
    return cues


def _segment_shifts(text: str, path: Path) -> dict[int, float]:
    """By the line on which each of several joined HLS segments starts: how far its clock lies behind the first's."""
    shifts, line, counted, first = {0: 0.0}, 0, 0, None
    for header in _VTT_HEADER.finditer(text):
        line, counted = line + text.count("\n", counted, header.start()), header.start()
        shifts[line] = 0.0
        if mapped := _CLOCK_MAP.search(header[0]):
            ticks, local = int(mapped[1]), parse_seconds(mapped[2], f"{path}, line {line + 1}")
            first = first or (ticks, local)
            shifts[line] = (ticks - first[0]) % _MPEG_CLOCK_TICKS / _MPEG_TICKS_A_SECOND - (local - first[1])
    return shifts


def _ends_with_cue_name(body: list[str], is_vtt: bool) -> bool:
    """Whether the line just above the next timing line is that cue's number or name."""
    stands_alone = len(body) > 1 and not body[-2].strip()
    return stands_alone if is_vtt else bool(body) and body[-1].strip().isdecimal()


def _plain_text(line: str) -> str:
    text = _MARKUP.sub("", _LINE_BREAK.sub(" ", line))
    # On the whole line, `html.unescape` would also take the "&not" out of "Q&notes".
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return " ".join(_DIRECTION_MARKS.sub("", text).split())


def _without_copies(cues: list[_Cue]) -> list[_Cue]:
    """A cue on the border of two segments is in both, either whole or cut at the border."""
    kept: list[_Cue] = []
    latest: dict[tuple[str, int], _Cue] = {}
    for cue in cues:
        twin = latest.get((cue.text, cue.lit))
        if twin and twin.segment != cue.segment and twin.start <= cue.start <= twin.end:
            twin.end, twin.segment = max(twin.end, cue.end), cue.segment
        elif not twin or (twin.start, twin.end) != (cue.start, cue.end):
            kept.append(cue)
            latest[cue.text, cue.lit] = cue
    return kept


def _join_highlights(cues: list[_Cue]) -> list[_Cue]:
    """One cue for a sentence that is shown again for each word. A highlight that goes back starts a new one."""
    joined: list[_Cue] = []
    for cue in cues:
        if joined and (last := joined[-1]).text == cue.text and _goes_on(last, cue):
            last.end, last.lit = max(last.end, cue.end), cue.lit or last.lit
        else:
            joined.append(cue)
    return joined


def _goes_on(last: _Cue, cue: _Cue) -> bool:
    if last.lit and cue.lit:
        return cue.lit > last.lit
    # Before and between the words, the sentence is shown plain.
    return 0 < (last.lit or cue.lit) < len(cue.text) and cue.start - last.end < _TOUCHING_SECONDS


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
