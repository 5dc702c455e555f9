"""Builds nodes or workloads from the rows of a CSV file."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from dunnage.files.amounts import AmountReader
from dunnage.files.convert import reader_for
from dunnage.files.errors import BadFile, BadValue, Place, Route, Warn, describe
from dunnage.files.tables.cells import Parser, normalize_number
from dunnage.files.tables.columns import NODES, WORKLOADS, Column, Layout
from dunnage.files.tables.headers import AMOUNT_FIELDS, is_column, match_header
from dunnage.files.tables.rows import Table, read_table
from dunnage_schemas.model import Node, Workload

T = TypeVar("T", Node, Workload)
Tree = dict[str, Any]

_TIMES = ("start", "end")
_ZERO = re.compile(r"0+(?:\.0*)?\s*(?:m|[KMGT]i?)?")
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?", re.IGNORECASE)


class Record(NamedTuple, Generic[T]):
    """One row. Times are in seconds, and None unless a trace gives them."""

    line: int
    value: T
    start: float | None
    end: float | None


def read_nodes(path: Path, warn: Warn) -> list[Record[Node]]:
    reader = _RecordReader(path, NODES, warn)
    records = list(reader.records(Node, lambda tree: tree.setdefault("capacity", {})))
    for index, column in reader.columns.items():
        if column.field == "capacity" and column.key in ("cpu", "memory"):
            for line in [line for line, cells in reader.table.rows if not cells[index]][:1]:
                place = Place(line, f"column {reader.table.header[index]}")
                warn(describe(path, place, f"empty, so this node offers no {column.key}"))
    return records


def read_workloads(path: Path, warn: Warn, *, as_trace: bool = False) -> list[Record[Workload]]:
    """Reads a file of workloads. Only in a trace are the times read, and `migratable` true by default."""
    reader = _RecordReader(path, WORKLOADS, warn)
    if not as_trace:
        reader.columns = {
            index: column for index, column in reader.columns.items() if column.field not in _TIMES
        }
        return list(reader.records(Workload, _complete_workload))
    if not any(column.field == "start" for column in reader.columns.values()):
        place = Place(reader.table.header_line)
        warn(describe(path, place, "there is no start column, so every workload starts at 0"))
    return list(reader.records(Workload, _complete_stay))


class _RecordReader:
    def __init__(self, path: Path, layout: Layout, warn: Warn) -> None:
        self.path = path
        self.warn = warn
        self.table = read_table(path, is_column, warn)
        self.columns = match_header(path, self.table, layout, warn)

    def records(self, kind: type[T], complete: Callable[[Tree], object]) -> Iterator[Record[T]]:
        """Yields a record for each row. `complete` turns what the cells gave into the fields of `kind`."""
        amounts = AmountReader()
        build = reader_for(kind, amounts)
        plan = [
            (at, column.field, column.key, _parser(column, self.table)) for at, column in self.columns.items()
        ]
        sizes = [index for index, column in self.columns.items() if column.field in AMOUNT_FIELDS]
        for line, cells in self.table.rows:
            try:
                tree = _row_tree(cells, plan)
                if not any(cells[index] for index in sizes):
                    raise BadValue("this row has no amount of any resource; write 0 if that is meant")
                if _TOTAL.fullmatch(tree.get("name", "")):
                    raise BadValue(
                        f"{tree['name']!r} looks like a row of totals; remove or rename it", "name"
                    )
                complete(tree)
                start, end = tree.pop("start", None), tree.pop("end", None)
                yield Record(line, build(tree), start, end)
            except BadValue as fault:
                raise BadFile(self.path, *self._locate(line, fault.full_route, fault.cause)) from None
            while amounts.warnings:
                entries, resource, cause = amounts.warnings.pop(0)
                field = next(field for field, value in tree.items() if value is entries)
                self.warn(describe(self.path, *self._locate(line, (field, resource), cause)))

    def _locate(self, line: int, route: Route, cause: str) -> tuple[Place, str]:
        """Finds the column that filled the field at `route`, and drops the field's name from the cause."""
        for index, column in self.columns.items():
            if route[:1] == (column.field,) and column.key in (None, *route[1:2]):
                place = Place(line, f"column {self.table.header[index]}")
                return place, cause.removeprefix(f"{column.key}: ")
        return Place(line), cause


def _parser(column: Column, table: Table) -> Parser:
    if not column.numeric:
        return column.parse
    # Most cells of a numeric column repeat.
    return cache(lambda cell: column.parse(normalize_number(cell, lambda: table.has_decimal_commas)))


def _row_tree(cells: list[str], plan: list[tuple[int, str, str | None, Parser]]) -> Tree:
    tree: Tree = {}
    for index, field, key, parse in plan:
        if not (cell := cells[index]):
            continue
        try:
            value = parse(cell)
        except BadValue as fault:
            raise BadValue(fault.cause, key).under(field) from None
        if key is None:
            tree[field] = value
        elif value is not None:
            tree.setdefault(field, {})[key] = value
    return tree


def _complete_workload(tree: Tree) -> None:
    requests = tree.get("requests", {})
    if (share := tree.pop("gpuMilli", None)) is not None:
        _share_gpu(requests, share)
    tree["requests"] = {name: amount for name, amount in requests.items() if not _ZERO.fullmatch(str(amount))}
    _complete_group(tree)


def _share_gpu(requests: Tree, share: int) -> None:
    count = str(requests.get("gpu", 1 if share else 0))
    if not 0 <= share <= 1000:
        raise BadValue(f"{share} is out of range; a share of one GPU is 0 to 1000", "gpuMilli")
    if (count == "0") != (share == 0) and count in ("0", "1"):
        raise BadValue(f"{share} contradicts a GPU count of {count}", "gpuMilli")
    if count == "1":
        requests["gpu"] = f"{share}m"


def _complete_group(tree: Tree) -> None:
    app, limit = tree.pop("appName", None), tree.pop("appLimit", 0)
    if limit > 0:
        if app is None or "group" in tree:
            raise BadValue("a limit needs an app_name, and no other group", "appLimit")
        tree["group"] = {"name": app, "maxPerNode": limit}
    if (group := tree.get("group")) is None:
        return
    if "name" not in group:
        raise BadValue("groupPolicy and maxPerNode need a group", next(iter(group))).under("group")
    if "maxPerNode" in group:
        group.setdefault("policy", "anti-affinity")
    if "policy" not in group:
        raise BadValue("a group needs a groupPolicy, such as anti-affinity", "name").under("group")


def _complete_stay(tree: Tree) -> None:
    _complete_workload(tree)
    tree.setdefault("migratable", True)
    start = tree.get("start", 0)
    if tree.get("end", start) < start:
        raise BadValue(f"the end ({tree['end']:.15g}) is before the start ({start:.15g})", "end")
