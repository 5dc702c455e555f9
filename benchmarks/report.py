"""A benchmark's results, printed as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


def show(tables: Iterable[Table]) -> None:
    for table in tables:
        print(f"\n## {table.title}\n")
        for row in (table.header, ["---"] * len(table.header), *table.rows):
            print("|", " | ".join(map(str, row)), "|", flush=True)


def with_range(values: Sequence[float], form: str) -> str:
    """The median, and then the least and the greatest value."""
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(values: Iterable[float], others: Iterable[float], form: str = ".2f") -> str:
    """Compare each run with the other side's run of the same turn."""
    return with_range([value / other for value, other in zip(values, others, strict=True)], form)


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]
