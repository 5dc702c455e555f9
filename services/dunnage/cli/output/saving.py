"""Puts a plan's summary in words and rows, for the terminal and for the HTML page."""

from collections.abc import Callable, Iterator
from functools import partial

from dunnage.cli.output.tables import amount_text
from dunnage.engine.model.wording import counted
from dunnage.engine.planners.dry_run import MOST_TO_ESTIMATE
from dunnage.engine.planners.prices import PRICE_LABEL
from dunnage.engine.planners.summary import Cause, Figures, Summary


def moments(summary: Summary) -> dict[str, Figures]:
    """The figures under their titles, in order. The last ones are the best that is known."""
    estimate = {"with consolidation": summary.with_consolidation.after} if summary.with_consolidation else {}
    return {"before": summary.before, "after": summary.after, **estimate}


def causes(summary: Summary) -> list[Cause]:
    return (summary.with_consolidation or summary).obstacles


def cost_text(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 10 or round(cost, 2) == cost else f"{cost:.4g}"


def has_prices(summary: Summary) -> bool:
    return any(figures.cost for figures in moments(summary).values())


def _use(resource: str, figures: Figures) -> str:
    return f"{figures.use.get(resource, 0):.0%}"


def _stranded(resource: str, figures: Figures) -> str:
    return amount_text(resource, figures.stranded.get(resource, 0))


def rows(summary: Summary) -> list[list[str]]:
    """A row for each measure, with its title and then a cell for each of the `moments`."""
    every = moments(summary).values()
    resources = dict.fromkeys(resource for figures in every for resource in figures.use)
    stranded = [name for name in resources if any(figures.stranded.get(name) for figures in every)]
    measures: dict[str, Callable[[Figures], str]] = {
        "nodes": lambda figures: f"{figures.nodes:,}",
        "nodes in use": lambda figures: f"{figures.nodes_in_use:,}",
        **({"cost": lambda figures: cost_text(figures.cost)} if has_prices(summary) else {}),
        **{f"{resource} reserved": partial(_use, resource) for resource in resources},
        **{f"{resource} stranded": partial(_stranded, resource) for resource in stranded},
    }
    moves = [summary.moves]
    if summary.with_consolidation:
        moves.append(summary.moves + summary.with_consolidation.moves)
    return [
        *([title, *map(cell, every)] for title, cell in measures.items()),
        ["moves needed", "", *(f"{count:,}" for count in moves)],
    ]


def headline(summary: Summary) -> str:
    estimate = summary.with_consolidation
    before, after = summary.before, (estimate or summary).after
    subject = "Consolidation" if estimate else "The plan"
    freed, saved = before.nodes_in_use - after.nodes_in_use, before.cost - after.cost
    if freed > 0:
        nodes = f"free {freed:,} of the {counted(before.nodes_in_use, 'node')} in use"
    else:
        nodes = f"take {counted(-freed, 'more node')} into use" if freed else "free no node"
    if not saved:
        return f"{subject} would {nodes}."
    share = f" ({abs(saved) / before.cost:.0%})" if before.cost else ""
    change = f"{'lower' if saved > 0 else 'raise'} the cost by {cost_text(round(abs(saved), 9))}{share}"
    return f"{subject} would {nodes}, and {change}."


def remarks(summary: Summary) -> Iterator[str]:
    """Yields what the reader has to know about the figures, and how to get more out of them."""
    if summary.workloads and not summary.migratable:
        yield "No workload is migratable, so none can move. --migratable assumes that they may."
    if not summary.consolidate and summary.workloads:
        if summary.with_consolidation:
            yield "Consolidation is off. Its trial may fill nodes completely. --consolidate lists the moves."
        else:
            slow = ", which takes a while for so large a fleet" * (summary.migratable > MOST_TO_ESTIMATE)
            yield f"Consolidation is off. --consolidate shows what it would save{slow}."
    for resource, count in summary.after.overloaded.items():
        yield (
            f"More {resource} is reserved than is offered on {counted(count, 'node')}. "
            "If you overcommit it, give the ratio with --overcommit."
        )
    unpriced = max(figures.unpriced for figures in moments(summary).values())
    if unpriced and has_prices(summary):
        yield f"The cost leaves out {counted(unpriced, 'node')} with no price."
    elif unpriced:
        yield f"No price is known. A pool's cost, the label {PRICE_LABEL} or --prices gives one."
