"""Writes a plan as one HTML page with pictures. It needs no script, font or image."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from html import escape

from dunnage.cli.base.terminal import plain
from dunnage.cli.output import saving
from dunnage.cli.output.plan_text import causes_section, sections, totals
from dunnage.engine.planners.dry_run import Outcome
from dunnage.engine.planners.summary import Figures, Summary
from dunnage.simulation.page import html_page

_STYLE = """
h2 { font-size: 1.1rem; margin: 2rem 0 .4rem } .headline { font-size: 1.3rem; color: var(--ink) }
.bars { display: grid; grid-template-columns: 9rem 1fr 5rem; gap: .3rem .8rem; align-items: center }
.bars span:nth-of-type(even) { text-align: right; font-variant-numeric: tabular-nums }
svg { display: block; width: 100%; height: 1.1rem; fill: currentColor }
.skyline { height: 7rem; border-bottom: 1px solid var(--soft); margin-bottom: 1rem }
.room { fill: var(--rule) } summary { cursor: pointer; padding: .3rem 0 }
.list th, .list td { text-align: left; padding: .2rem 1.5rem .2rem 0; overflow-wrap: break-word }
.list th { font-weight: 600 }
"""
_COLOURS = {"before": "p1", "after": "p0", "with consolidation": "p2"}
_MOST_ROWS = 1000
# A picture of more nodes than this has no gaps between their columns.
_MOST_SPACED = 300
_TERMS = (
    "The figures count what workloads have reserved, not what they were measured to use. Room is stranded on "
    "a node in use that is too full for a workload of the median size. A node in a pool costs its price "
    "until it is removed, and any other node while it is in use. The cost is in the unit of the prices given."
)


def plan_page(outcome: Outcome, now: datetime, assumptions: Iterable[str]) -> str:
    summary = outcome.summary
    assert summary is not None
    parts = [
        f'<p class="headline">{_text(saving.headline(summary))}</p>',
        f"<p>It was planned on {now:%Y-%m-%d at %H:%M} UTC, and nothing has been changed.</p>",
        *(f"<p>It assumes that {_text(assumption)}.</p>" for assumption in assumptions),
        '<div class="charts">',
        *_comparisons(summary),
        "</div><h2>How full each node is</h2>",
        "<p>Each column is a node in use, as tall as the reserved share of its fullest resource.</p>",
        *_skylines(summary),
        "<h2>Figures</h2>",
        _table(["", *saving.moments(summary)], saving.rows(summary), "figures"),
        *(f"<p>{_text(remark)}</p>" for remark in (*saving.remarks(summary), _TERMS)),
    ]
    if (causes := causes_section(summary)).rows:
        parts += [f"<h2>{causes.title}</h2>", _table(causes.header, causes.rows, "figures list")]
    parts += ["<h2>The plan</h2>", f"<p>{totals(outcome)}</p>"]
    for title, header, rows in sections(outcome, whole=True):
        table = _table(header, rows, "figures list")
        parts.append(f"<details><summary>{title} ({len(rows):,})</summary>{table}</details>")
    return html_page("What Dunnage would do to this fleet", parts, _STYLE)


def _text(value: object) -> str:
    return "" if value is None else escape(plain(value))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], style: str) -> str:
    """An empty column is left out."""
    cells = [list(map(_text, row)) for row in rows[:_MOST_ROWS]]
    shown = [place for place in range(len(header)) if any(row[place] for row in cells)]
    lines = ["".join(f'<th scope="col">{_text(header[place])}</th>' for place in shown)]
    for row in cells:
        first, *others = (row[place] for place in shown)
        heading = f"<td>{first}</td>" if header[0] else f'<th scope="row">{first}</th>'
        lines.append(heading + "".join(f"<td>{cell}</td>" for cell in others))
    more = len(rows) - len(cells)
    rest = f"<p>There are {more:,} more, which <code>-o json</code> lists.</p>" if more else ""
    return f'<div class="{style}"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>{rest}'


def _comparisons(summary: Summary) -> Iterator[str]:
    every = saving.moments(summary).values()
    yield _bars("Nodes in use", summary, [(each.nodes_in_use, f"{each.nodes_in_use:,}") for each in every])
    if saving.has_prices(summary):
        yield _bars("Cost", summary, [(each.cost, saving.cost_text(each.cost)) for each in every])
    for resource in dict.fromkeys(resource for each in every for resource in each.use):
        shares = (each.use.get(resource, 0) for each in every)
        yield _bars(
            f"Reserved share of {resource}", summary, [(share, f"{share:.0%}") for share in shares], 1
        )


def _bars(title: str, summary: Summary, values: list[tuple[float, str]], least_scale: float = 0) -> str:
    scale = max(least_scale, *(value for value, _ in values)) or 1
    bars = (
        f'<span>{moment}</span><svg class="{_COLOURS[moment]}" aria-hidden="true">'
        f'<rect class="room" width="100%" height="100%"/><rect width="{value / scale:.2%}" height="100%"/>'
        f"</svg><span>{words}</span>"
        for moment, (value, words) in zip(saving.moments(summary), values, strict=True)
    )
    return f'<figure><figcaption>{_text(title)}</figcaption><div class="bars">{"".join(bars)}</div></figure>'


def _skylines(summary: Summary) -> Iterator[str]:
    moments = saving.moments(summary)
    width = max(1, *(sum(node.in_use for node in figures.by_node) for figures in moments.values()))
    for moment, figures in moments.items():
        label = f"{moment.capitalize()}: {figures.nodes_in_use:,} in use"
        yield (
            f'<figure><figcaption>{label}</figcaption><svg class="skyline {_COLOURS[moment]}" role="img" '
            f'aria-label="{label}" viewBox="0 0 {width} 1" preserveAspectRatio="none">'
            f"{''.join(_columns(figures, 0.85 if width <= _MOST_SPACED else 1))}</svg></figure>"
        )


def _columns(figures: Figures, width: float) -> Iterable[str]:
    nodes = sorted((node for node in figures.by_node if node.in_use), key=lambda node: -node.use)
    for place, node in enumerate(nodes):
        height = min(node.use, 1)
        yield (
            f"<g><title>{_text(node.name)}: {node.use:.0%}</title>"
            f'<rect class="room" x="{place}" width="{width}" height="1"/>'
            f'<rect x="{place}" y="{1 - height:.3f}" width="{width}" height="{height:.3f}"/></g>'
        )
