"""The figures of a comparison in words and rows, for the terminal and the report alike."""

from dunnage.simulation.results import Comparison, Result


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
    columns = [_figures(result) for result in comparison.policies]
    measures = dict.fromkeys(measure for column in columns for measure in column)
    return [[measure, *(column.get(measure, "-") for column in columns)] for measure in measures]


def caveats(comparison: Comparison) -> list[str]:
    return [
        f"Under {result.policy}, {result.waiting.never_ran:,} never ran, such as {result.waiting.example}"
        for result in comparison.policies
        if result.waiting.never_ran
    ]


def _figures(result: Result) -> dict[str, str]:
    waiting, bound = result.waiting, result.bound_node_hours
    return {
        "policy": result.policy,
        "node-hours": f"{result.node_hours:,.1f}",
        "lower bound": f"{bound:,.1f}",
        "above the bound": f"{result.node_hours / bound - 1:+.1%}" if bound else "-",
        "busy node-hours": f"{result.busy_node_hours:,.1f}",
        **({} if result.cost is None else {"cost": f"{result.cost:,.2f}"}),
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
