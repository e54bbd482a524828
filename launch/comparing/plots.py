"""Two small SVG plots. They need no script, so the report shows the same anywhere."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

COLOURS = ("#1f6fb2", "#d9480f", "#2b8a3e", "#862e9c", "#666666")
_LEFT, _TOP, _BOTTOM = 52, 26, 40
_LINE_HEIGHT, _LETTER_WIDTH = 13, 6.6


class Point(NamedTuple):
    label: str
    x: float
    values: Sequence[float]


class _Axis(NamedTuple):
    place: Callable[[float], float]
    ticks: list[float]


def loss_curves(title: str, curves: Sequence[Sequence[tuple[float, float]]]) -> str:
    """`(step, loss)` points for each seed."""
    width, height = 300, 190
    points = [point for curve in curves for point in curve]
    x = _linear(0, max(step for step, _ in points), _LEFT, width - 16)
    y = _linear(min(loss for _, loss in points), max(loss for _, loss in points), height - _BOTTOM, _TOP)
    marks = []
    for number, curve in enumerate(curves):
        line = " ".join(f"{x.place(step):.1f},{y.place(loss):.1f}" for step, loss in [*curve[:1], *curve])
        style = f'fill="none" stroke="{COLOURS[number % len(COLOURS)]}" stroke-width="1.5" stroke-linecap="round"'
        marks.append(f'<polyline points="{line}" {style}/>')
    return _frame(title, "step", width, height, x, y, marks)


def score_against_compute(
    score: str, points: Sequence[Point], chance: float | None, across: str = "pre-training TFLOP"
) -> str:
    """Each model's mean, with a bar from its lowest seed to its highest."""
    width, height = 720, 400
    values = [value for point in points for value in point.values]
    x = _logarithmic(min(p.x for p in points), max(p.x for p in points), _LEFT, width - 120)
    y = _linear(min(0, *values), max(chance or 0, *values), height - _BOTTOM, _TOP)
    dots = [(x.place(point.x), y.place(sum(point.values) / len(point.values)), point) for point in points]
    marks, taken = [], [(left - 4, left + 4, middle) for left, middle, _ in dots]
    if chance is not None:
        level = y.place(chance)
        marks.append(f'<path d="M{_LEFT} {level:.1f}H{width - 120}" stroke="#666" stroke-dasharray="4 4"/>')
        marks.append(_text(width - 114, level + 4, "chance", "start"))
        taken.append((width - 114, width, level))
    for left, middle, (label, _, some) in sorted(dots, key=lambda dot: -dot[0]):
        start, end = left + 8, left + 8 + _LETTER_WIDTH * len(label)
        others = [line for first, last, line in taken if start < last and first < end]
        free = [n for n in range(_TOP, height) if all(abs(n - other) >= _LINE_HEIGHT for other in others)]
        line = min(free, key=lambda n: abs(n - middle), default=middle)
        taken.append((start, end, line))
        marks += [
            f'<path d="M{left:.1f} {y.place(min(some)):.1f}V{y.place(max(some)):.1f}" stroke="{COLOURS[0]}"/>',
            f'<path d="M{left:.1f} {middle:.1f}L{left + 8:.1f} {line:.1f}" stroke="#aaa"/>',
            f'<circle cx="{left:.1f}" cy="{middle:.1f}" r="3.5" fill="{COLOURS[0]}"/>',
            _text(left + 9, line + 4, label, "start"),
        ]
    return _frame(score, across, width, height, x, y, marks)


def _frame(title: str, across: str, width: int, height: int, x: _Axis, y: _Axis, marks: list[str]) -> str:
    floor, end = height - _BOTTOM, x.place(x.ticks[-1])
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for tick in y.ticks:
        parts.append(f'<path d="M{_LEFT} {y.place(tick):.1f}H{end:.1f}" stroke="#e4e4e4"/>')
        parts.append(_text(_LEFT - 6, y.place(tick) + 4, f"{tick:g}", "end"))
    parts += [_text(x.place(tick), floor + 16, f"{tick:g}", "middle") for tick in x.ticks]
    parts += [_text(_LEFT, 14, title, "start"), _text((_LEFT + end) / 2, height - 6, across, "middle")]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" role="img" '
        f'font-family="sans-serif" font-size="12"><title>{escape(title)} against {across}</title>\n'
        + "\n".join([*parts, *marks])
        + "\n</svg>\n"
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _linear(low: float, high: float, start: float, end: float) -> _Axis:
    rough = (high - low or abs(high) or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = unit * next(factor for factor in (1, 2, 5, 10) if factor * unit >= rough)
    first = math.floor(low / step)
    last = max(first + 1, math.ceil(high / step))
    ticks = [number * step for number in range(first, last + 1)]
    return _Axis(lambda value: start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), ticks)


def _logarithmic(low: float, high: float, start: float, end: float) -> _Axis:
    first = math.floor(math.log10(low))
    last = max(first + 1, math.ceil(math.log10(high)))
    ticks = [10.0**power for power in range(first, last + 1)]
    return _Axis(lambda value: start + (end - start) * (math.log10(value) - first) / (last - first), ticks)
