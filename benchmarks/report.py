"""A benchmark's results, printed as Markdown."""

from collections.abc import Iterable, Sequence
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


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]
