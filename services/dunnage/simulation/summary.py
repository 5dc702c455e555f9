"""The figures of a comparison in words and rows, for the terminal and the report alike."""

from dunnage.simulation.results import Comparison, Difference, Result, WhatIf


def duration(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * size:
            return f"{round(seconds / size, 1):g}{unit}"
    return f"{round(seconds, 1):g}s"


def conditions(comparison: Comparison) -> str:
    timing, count = comparison.timing, comparison.workloads
    return (
        f"{count:,} workload{'' if count == 1 else 's'} over {duration(timing.until)}; "
        f"boot time {duration(timing.boot_time)}, move time {duration(timing.move_time)}, "
        f"interval {duration(timing.interval)}."
    )


def rows(comparison: Comparison) -> list[list[str]]:
    """The policies' names, then a row for each measure: its name and each policy's figure."""
    return _side_by_side([_figures(result) for result in comparison.policies])


def what_if_rows(what_if: WhatIf) -> list[list[str]]:
    """Like `rows`, with what happened first, and each policy's difference from that after its own figure."""
    columns = [_figures(what_if.actual)]
    for result, difference in zip(what_if.policies, what_if.differences, strict=True):
        columns += _figures(result), _changes(difference)
    return _side_by_side(columns)


def _side_by_side(columns: list[dict[str, str]]) -> list[list[str]]:
    measures = dict.fromkeys(measure for column in columns for measure in column)
    return [[measure, *(column.get(measure, "-") for column in columns)] for measure in measures]


def caveats(comparison: Comparison) -> list[str]:
    return [
        f"Under {result.policy}, {result.waiting.never_ran:,} never ran, such as {result.waiting.example}"
        for result in comparison.policies
        if result.waiting.never_ran
    ]


def _amount(value: float, places: int, sign: str = "") -> str:
    """A short log has only fractions of a node-hour."""
    return f"{value:{sign},.{3 if 0 < abs(value) < 1 else places}f}"


def _changes(difference: Difference) -> dict[str, str]:
    waits = {"mean": difference.wait_mean, "p95": difference.wait_p95, "max": difference.wait_max}
    return {
        "policy": "difference",
        "node-hours": _amount(difference.node_hours, 1, "+"),
        "busy node-hours": _amount(difference.busy_node_hours, 1, "+"),
        **({} if difference.cost is None else {"cost": _amount(difference.cost, 2, "+")}),
        "peak nodes": f"{difference.peak_nodes:+,}",
        "moves": f"{difference.moves:+,}",
        **{f"wait, {name}": "+-"[round(wait, 1) < 0] + duration(abs(wait)) for name, wait in waits.items()},
        "never ran": f"{difference.never_ran:+,}",
        "time served": f"{difference.served:+.2%}",
        **{f"use of {name}": f"{share:+.1%}" for name, share in difference.use.items()},
    }


def _figures(result: Result) -> dict[str, str]:
    waiting, bound = result.waiting, result.bound_node_hours
    return {
        "policy": result.policy,
        "node-hours": _amount(result.node_hours, 1),
        "lower bound": _amount(bound, 1),
        "above the bound": f"{result.node_hours / bound - 1:+.1%}" if bound else "-",
        "busy node-hours": _amount(result.busy_node_hours, 1),
        **({} if result.cost is None else {"cost": _amount(result.cost, 2)}),
        "peak nodes": f"{result.peak_nodes:,}",
        "moves": f"{result.moves:,}",
        "wait, mean": duration(waiting.mean),
        "wait, p95": duration(waiting.p95),
        "wait, max": duration(waiting.max),
        "never ran": f"{waiting.never_ran:,}",
        # Only a run in which nothing waited reads as 100%.
        "time served": f"{result.served if result.served == 1 else min(result.served, 0.9999):.2%}",
        **{f"use of {name}": f"{share:.1%}" for name, share in result.use.items()},
    }
