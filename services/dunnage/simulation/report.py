"""Writes a comparison as one HTML page with charts. It needs no script, font or image."""

from collections.abc import Callable, Iterator, Sequence
from html import escape
from math import ceil, floor, log10
from typing import NamedTuple

from dunnage.simulation.page import html_page
from dunnage.simulation.results import Comparison, Result, Series
from dunnage.simulation.summary import caveats, conditions, rows

_COLOURS = 6
_STYLE = """
.key { position: sticky; top: 0; display: flex; flex-wrap: wrap; gap: 0 1.5rem; margin: 1.5rem 0 .5rem;
  padding: .5rem 0; background: var(--page) }
.key span::before { content: ""; display: inline-block; width: 1.6rem; margin-right: .4rem;
  vertical-align: middle; border-top: 3px solid }
.key .bound::before { border-top: 2px dashed } .key .again::before { border-top-style: dotted }
svg text { fill: var(--soft); font-size: 12px } .grid { stroke: var(--rule) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round }
polyline.bound { stroke-width: 1.2; stroke-dasharray: 5 3 } polyline.again { stroke-dasharray: 2 2 }
"""
_NOTES = (
    "The lower bound is the fewest nodes whose summed room covers the summed demand at each moment. "
    "A workload with an end leaves then even if it waited, so a policy that serves less than all of the time "
    "can come in under the bound. Each point is the mean of one slice of the run, or for waiting its peak."
)
_WIDTH, _HEIGHT = 520, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 500, 10, 214


class Line(NamedTuple):
    label: str
    # There is one for each equal slice of the time axis.
    values: Sequence[float]
    # The style sheet's classes.
    style: str


def html_report(comparison: Comparison) -> str:
    bounds = _bounds(comparison.policies)
    key = (*_lines(comparison.policies, lambda series: series.nodes), *bounds)
    parts = [
        f"<p>{escape(conditions(comparison))}</p>",
        '<div class="figures"><table>',
        *_table(comparison),
        "</table></div>",
        *(f"<p>{escape(caveat)}</p>" for caveat in caveats(comparison)),
        '<div class="key">',
        *(f'<span class="{line.style}">{escape(line.label)}</span>' for line in key),
        '</div><div class="charts">',
        *_charts(comparison, bounds),
        f"</div><p>{_NOTES}</p>",
    ]
    return html_page(f"Simulation of {comparison.trace}", parts, _STYLE)


def _style(place: int) -> str:
    return f"p{place % _COLOURS}{' again' if place >= _COLOURS else ''}"


def _table(comparison: Comparison) -> Iterator[str]:
    (_, *names), *body = rows(comparison)
    heads = (f'<th scope="col" class="{_style(at)}">{escape(name)}</th>' for at, name in enumerate(names))
    yield f"<tr><th></th>{''.join(heads)}</tr>"
    for measure, *figures in body:
        cells = "".join(f"<td>{escape(figure)}</td>" for figure in figures)
        yield f'<tr><th scope="row">{escape(measure)}</th>{cells}</tr>'


def _lines(results: Sequence[Result], pick: Callable[[Series], list[float] | None]) -> list[Line]:
    return [
        Line(result.policy, values, _style(place))
        for place, result in enumerate(results)
        if (values := pick(result.series))
    ]


def _bounds(results: Sequence[Result]) -> list[Line]:
    """The policies share one bound, unless their overcommit differs."""
    lines = _lines(results, lambda series: series.bound)
    if all(line.values == lines[0].values for line in lines):
        return [Line("lower bound", lines[0].values, "bound")]
    return [Line(f"lower bound of {line.label}", line.values, f"{line.style} bound") for line in lines]


def _charts(comparison: Comparison, bounds: list[Line]) -> Iterator[str]:
    results, until = comparison.policies, comparison.timing.until

    def use_of(resource: str) -> list[Line]:
        return _lines(results, lambda series: series.use.get(resource))

    yield _chart("Nodes", _lines(results, lambda series: series.nodes) + bounds, until)
    yield _chart("Waiting workloads", _lines(results, lambda series: series.waiting), until)
    yield _chart("Moves so far", _lines(results, lambda series: series.moves), until)
    for resource in sorted({resource for result in results for resource in result.use}):
        yield _chart(f"Use of {resource}", use_of(resource), until, shares=True)


def _chart(title: str, lines: Sequence[Line], until: float, *, shares: bool = False) -> str:
    """Returns a line chart as inline SVG. With `shares` the values are percentages, and otherwise counts."""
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
    """Returns the round step that cuts a span into at most six parts."""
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
    unit, size = next(((name, length) for name, length in units if until >= 3 * length), ("s", 1))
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
