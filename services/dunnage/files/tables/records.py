"""Builds nodes, workloads or a trace from the rows of a CSV file."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from dunnage.files.amounts import AmountReader
from dunnage.files.convert import reader_for
from dunnage.files.documents import collector_paused
from dunnage.files.errors import BadFile, BadValue, Place, Route, Warn, describe
from dunnage.files.scalars import Reader
from dunnage.files.tables.cells import Parser, normalize_number, thousands_marks
from dunnage.files.tables.columns import NODES, WORKLOADS
from dunnage.files.tables.dates import date_parser
from dunnage.files.tables.header import AMOUNT_FIELDS, Renames
from dunnage.files.tables.rows import Table, read_table
from dunnage_schemas.model import Node, Workload

T = TypeVar("T", Node, Workload)
Tree = dict[str, Any]

_TIMES = ("start", "end", "duration")
_ZERO = re.compile(r"0+(?:\.0*)?\s*(?:m|[KMGT]i?)?")
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?", re.IGNORECASE)


class Record(NamedTuple, Generic[T]):
    """One row. Times are in seconds, and None unless a trace gives them."""

    line: int
    value: T
    start: float | None
    end: float | None
    duration: float | None


class Stay(NamedTuple):
    """A workload and its time in the fleet, in seconds. With no end it outlasts the trace."""

    workload: Workload
    start: float
    end: float | None
    # A job leaves once it has run for so long without a break, unless its `end` comes first.
    duration: float | None = None


def read_nodes(path: Path, warn: Warn, renames: Renames) -> list[Record[Node]]:
    table = read_table(path, NODES, warn, renames)
    records = list(_records(table, Node, _complete_node, warn))
    for index, column in table.columns.items():
        if column.field == "capacity" and column.key in ("cpu", "memory"):
            for line in [line for line, cells in table.rows if not cells[index]][:1]:
                place = Place(line, f"column {table.header[index]}")
                warn(describe(path, place, f"empty, so this node offers no {column.key}"))
    return records


def read_workloads(path: Path, warn: Warn, renames: Renames) -> list[Record[Workload]]:
    """Reads a file of workloads, and ignores the times that a trace has."""
    table = read_table(path, WORKLOADS, warn, renames)
    table.columns = {index: column for index, column in table.columns.items() if column.field not in _TIMES}
    return list(_records(table, Workload, _complete_workload, warn))


@collector_paused()
def read_trace(path: Path, *, warn: Warn, renames: Renames | None = None) -> list[Stay]:
    """Returns a trace's stays, by start and then in file order. Its workloads are `migratable` by default."""
    table = read_table(path, WORKLOADS, warn, renames or Renames())
    if not any(column.field == "start" for column in table.columns.values()):
        place = Place(table.header_line)
        warn(describe(path, place, "there is no start column, so every workload starts at 0"))
    records = list(_records(table, Workload, _complete_stay, warn))
    lines: dict[str, int] = {}
    for line, workload, *_ in records:
        if (first := lines.setdefault(workload.name, line)) != line:
            cause = f"there is already a workload named {workload.name!r}, on line {first}"
            raise BadFile(path, Place(line), cause)
    stays = (Stay(record.value, record.start or 0.0, record.end, record.duration) for record in records)
    return sorted(stays, key=lambda stay: stay.start)


def _records(table: Table, kind: type[T], complete: Reader, warn: Warn) -> Iterator[Record[T]]:
    """Yields a record for each row. `complete` turns what the cells gave into the fields of `kind`."""
    amounts = AmountReader()
    build = reader_for(kind, amounts)
    plan = [(at, column.field, column.key, _parser(table, at)) for at, column in table.columns.items()]
    sizes = [index for index, column in table.columns.items() if column.field in AMOUNT_FIELDS]
    skipped = defaultdict[str, list[int]](list)
    for line, cells in table.rows:
        try:
            tree = _row_tree(cells, plan)
            if what := tree.pop("skip", ""):
                skipped[what].append(line)
                continue
            if not (any(cells[index] for index in sizes) or (table.is_export and "node" in tree)):
                raise BadValue("this row has no amount of any resource; write 0 if that is meant")
            if _TOTAL.fullmatch(tree.get("name", "")):
                raise BadValue(f"{tree['name']!r} looks like a row of totals; remove or rename it", "name")
            complete(tree)
            start, end, duration = (tree.pop(field, None) for field in _TIMES)
            yield Record(line, build(tree), start, end, duration)
        except BadValue as fault:
            raise BadFile(table.path, *_locate(table, line, fault.full_route, fault.cause)) from None
        while amounts.warnings:
            entries, resource, cause = amounts.warnings.pop(0)
            field = next(field for field, value in tree.items() if value is entries)
            warn(describe(table.path, *_locate(table, line, (field, resource), cause)))
    for what, lines in skipped.items():
        warn(
            describe(table.path, Place(lines[0]), f"{what} do not run, so they are left out ({len(lines):,})")
        )


def _locate(table: Table, line: int, route: Route, cause: str) -> tuple[Place, str]:
    """Finds the column that filled the field at `route`, and drops the field's name from the cause."""
    for index, column in table.columns.items():
        if route[:1] == (column.field,) and column.key in (None, *route[1:2]):
            return Place(line, f"column {table.header[index]}"), cause.removeprefix(f"{column.key}: ")
    return Place(line), cause


def _parser(table: Table, index: int) -> Parser:
    column, cells = table.columns[index], (cells[index] for _, cells in table.rows)
    if column.dated:
        return date_parser(cells)
    if not column.numeric:
        return column.parse
    marks = thousands_marks(cells, table.has_decimal_commas) if column.whole else ""
    # Most cells of a numeric column repeat.
    return cache(lambda cell: column.parse(normalize_number(cell, lambda: table.has_decimal_commas, marks)))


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


def _complete_node(tree: Tree) -> None:
    tree.setdefault("capacity", {})
    for fields in tree.pop("state", {}).values():
        tree.update(fields)


def _complete_workload(tree: Tree) -> None:
    requests = tree.get("requests", {})
    if (share := tree.pop("gpuMilli", None)) is not None:
        _share_gpu(requests, share)
    tree["requests"] = {name: amount for name, amount in requests.items() if not _ZERO.fullmatch(str(amount))}
    if tree.get("reserved") == requests and "step" not in tree:
        del tree["reserved"]
    _complete_group(tree)
    _check_gang(tree)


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


def _check_gang(tree: Tree) -> None:
    if (gang := tree.get("gang")) is None:
        return
    if "name" not in gang:
        raise BadValue("gangMin and gangTopologyKey need a gang", next(iter(gang))).under("gang")
    if "min" not in gang:
        raise BadValue("a gang needs a gangMin: how many members must start together", "name").under("gang")


def _complete_stay(tree: Tree) -> None:
    _complete_workload(tree)
    tree.setdefault("migratable", True)
    start = tree.get("start", 0)
    if tree.get("end", start) < start:
        raise BadValue(f"the end ({tree['end']:.15g}) is before the start ({start:.15g})", "end")
