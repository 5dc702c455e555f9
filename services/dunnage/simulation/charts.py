"""A line chart as inline SVG. Colours come from the page's style sheet."""

from collections.abc import Iterator, Sequence
from html import escape
from math import ceil, floor, log10
from typing import NamedTuple

_WIDTH, _HEIGHT = 520, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 500, 10, 214


class Line(NamedTuple):
    label: str
    # One for each equal slice of the time axis.
    values: Sequence[float]
    # The style sheet's classes.
    style: str


def chart(title: str, lines: Sequence[Line], until: float, *, shares: bool = False) -> str:
    """With `shares` the values are shown as percentages. Otherwise they are counts."""
    highest = max([1.0, *(max(line.values) for line in lines)])
    step = 0.25 if shares and highest == 1 else max(_round_step(highest), 0 if shares else 1)
    top = ceil(highest / step) * step
    marks = [*_value_axis(top, step, shares), *_time_axis(until), *(_path(line, top) for line in lines)]
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(marks)}</svg></figure>"
    )


def _round_step(span: float) -> float:
    """The round step that cuts a span into at most six parts."""
    power = 10.0 ** floor(log10(span / 6))
    return next(power * digit for digit in (1, 2, 5, 10) if span <= power * digit * 6)


def _height(value: float, top: float) -> str:
    return f"{_BOTTOM - (_BOTTOM - _TOP) * value / top:.1f}"


def _value_axis(top: float, step: float, shares: bool) -> Iterator[str]:
    for number in range(round(top / step) + 1):
        value = number * step
        y, label = _height(value, top), f"{value:.0%}" if shares else f"{value:,.0f}"
        yield f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y}" dy="4" text-anchor="end">{label}</text>'


def _time_axis(until: float) -> Iterator[str]:
    units = ("d", 86400), ("h", 3600), ("m", 60)
    unit, size = next((one for one in units if until >= 3 * one[1]), ("s", 1))
    span = until / size
    step = _round_step(span)
    for number in range(floor(span / step + 1e-9) + 1):
        x = _LEFT + (_RIGHT - _LEFT) * number * step / span
        yield f'<path class="grid" d="M{x:.1f} {_BOTTOM}v5"/>'
        yield f'<text x="{x:.1f}" y="{_BOTTOM + 19}" text-anchor="middle">{number * step:g}{unit}</text>'


def _path(line: Line, top: float) -> str:
    width = (_RIGHT - _LEFT) / len(line.values)
    points = " ".join(
        f"{_LEFT + width * (place + 0.5):.1f},{_height(value, top)}"
        for place, value in enumerate(line.values)
    )
    return f'<polyline class="{line.style}" points="{points}"><title>{escape(line.label)}</title></polyline>'
