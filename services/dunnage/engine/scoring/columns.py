"""What filters and weighers ask about the nodes, answered for many rows at once.

An answer that needs a pass over the node records is cached until one of those records changes.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.model.indexes import AmountsBy
from dunnage.engine.scoring.domains import Domains
from dunnage.engine.scoring.node_rows import (
    CEILING,
    EVERY_ROW,
    Ints,
    Mask,
    NodeRows,
    RowNumbers,
    Rows,
    Scores,
)
from dunnage.engine.usage.accounts import Account
from dunnage_schemas.records import NodeRecord

T = TypeVar("T")

_MAX_CACHED = 512
_UNKNOWN = -1
# A table with no more nodes than this is read anew each time.
_FEW = 32


class _Amounts:
    def __init__(self, size: int) -> None:
        self.column: Ints = np.zeros(size, np.int64)
        self.generation = -1


def _amount(by_node: AmountsBy[str], node: NodeRecord | None, resource: str) -> int:
    return min(by_node[node.name].get(resource, 0), CEILING) if node and node.name in by_node else 0


class Columns(NodeRows):
    def use(self) -> Scores:
        """The largest share that workloads have of the CPU, memory and devices that a row's daemons leave.

        Other resources count only on a node that has none of these: a full network card does not make a
        node well used.
        """
        main, other, has_main = np.zeros(len(self)), np.zeros(len(self)), np.zeros(len(self), np.bool_)
        for name, column in self.resources.items():
            use = other
            if name in ("cpu", "memory") or name in self.device_resources:
                use, has_main = main, has_main | (column.limit > 0)
            left = np.maximum(column.limit - column.overhead, 1)
            np.maximum(use, (column.reserved - column.standby - column.overhead) / left, out=use)
        return np.where(has_main, main, other)

    def fullness(self) -> Scores:
        """The larger of the shares that are reserved of a row's CPU and memory."""
        both = self.resource("cpu"), self.resource("memory")
        fullness: Scores = np.maximum(*(column.reserved / np.maximum(column.limit, 1) for column in both))
        return fullness

    def drained(self, rows: Rows = EVERY_ROW) -> Mask:
        return self.where("drained", lambda node: node.drain is not None, rows)

    def numbers(self, rows: Rows) -> RowNumbers:
        """The numbers of some rows. The result may be a view, and must not be changed."""
        return self._numbers[rows]

    def name(self, row: int) -> str:
        node = self.nodes[row]
        assert node is not None
        return node.name

    def names(self, rows: Mask) -> list[str]:
        """The names of some rows' nodes, sorted, since the rows' own order depends on history."""
        return sorted(map(self.name, np.flatnonzero(rows).tolist()))

    def named(self, names: Iterable[str | None]) -> Mask:
        mask = np.zeros(len(self), np.bool_)
        mask[[self.row_of[name] for name in names if name in self.row_of]] = True
        return mask

    def of_nodes(self, key: Hashable, value: Callable[[NodeRecord], int], rows: Rows) -> NDArray[np.int8]:
        """A count from 0 to 127 for each node record, cached under `key` until that record changes."""
        known = self._cached.pop(key, None)
        column, whole_at = known or (np.full(len(self), _UNKNOWN, np.int8), None)
        if len(self._cached) >= _MAX_CACHED:
            del self._cached[next(iter(self._cached))]
        self._cached[key] = column, whole_at
        if whole_at != self.node_generation:
            for row in self._numbers[rows][column[rows] == _UNKNOWN].tolist():
                node = self.nodes[row]
                column[row] = min(value(node), 127) if node else 0
            if rows is EVERY_ROW:
                self._cached[key] = column, self.node_generation
        return column[rows]

    def where(self, key: Hashable, test: Callable[[NodeRecord], bool], rows: Rows) -> Mask:
        """A test of each node record, cached like `of_nodes`."""
        return self.of_nodes(key, test, rows).view(np.bool_)

    def derived(self, key: Hashable, derive: Callable[[], T]) -> T:
        """Something about all node records together, cached under `key` until any of them changes."""
        if key not in self._derived:
            if len(self._derived) >= _MAX_CACHED:
                self._derived.clear()
            self._derived[key] = derive()
        derived: T = self._derived[key]
        return derived

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """A step's own cache about the rows, which it must renew by their generations."""
        kept: T = self._kept.pop(key, None) or make()
        if len(self._kept) >= _MAX_CACHED:
            del self._kept[next(iter(self._kept))]
        self._kept[key] = kept
        return kept

    def domains(self, key: str) -> Domains:
        domains = self._domains.get(key)
        if domains is None or len(domains) > 2 * len(self) + 1:
            if len(self._domains) >= _MAX_CACHED:
                self._domains.clear()
            # What was derived may hold the old numbers.
            self._derived.clear()
            domains = self._domains[key] = Domains(key, len(self))
            for row, node in enumerate(self.nodes):
                domains.write(row, node)
        return domains

    def counted(self, counts: Mapping[str, int]) -> tuple[RowNumbers, Ints]:
        """The rows of the known nodes among these, and their counts."""
        row_of = self.row_of
        rows = np.array([row_of.get(name, -1) for name in counts], np.intp)
        known = rows >= 0
        return rows[known], np.fromiter(counts.values(), np.int64, len(counts))[known]

    def by_row(self, counts: Mapping[str, int]) -> Scores:
        """Each row's count, which is zero for a node that has none."""
        return np.bincount(*self.counted(counts), len(self)).astype(np.float64)

    def amounts(self, key: Hashable, by_node: AmountsBy[str], resource: str, rows: Rows) -> Ints:
        """One resource of a table that the accounts keep by node. A large table is cached under `key`."""
        if not isinstance(rows, slice) and len(rows) <= _FEW:
            nodes = (self.nodes[row] for row in rows.tolist())
            return np.array([_amount(by_node, node, resource) for node in nodes], np.int64)
        is_large = len(by_node) > _FEW
        known = self.kept((key, resource), lambda: _Amounts(len(self))) if is_large else _Amounts(len(self))
        changed = np.flatnonzero(self.row_generations > known.generation) if is_large else None
        if changed is None or len(changed) > len(by_node):
            known.column[:] = 0
            changed = self.counted(dict.fromkeys(by_node, 0))[0]
        for row in changed.tolist():
            known.column[row] = _amount(by_node, self.nodes[row], resource)
        known.generation = self.generation
        return known.column[rows]

    def of_group(self, group: str, value: Callable[[Account], int], rows: Rows) -> Ints:
        """A value of the account of each node that has members of a group, and zero for the others."""
        holders = self.accounts.group_nodes.of(group)
        if len(numbers := self._numbers[rows]) < len(holders):
            nodes = (self.nodes[row] for row in numbers.tolist())
            return np.array(
                [value(self.accounts[n.name]) if n and n.name in holders else 0 for n in nodes], np.int64
            )
        column = np.zeros(len(self), np.int64)
        for name in holders:
            if name in self.row_of:
                column[self.row_of[name]] = value(self.accounts[name])
        return column[rows]

    def by_name(self, rows: RowNumbers) -> int:
        """The row whose name comes first."""
        return rows.item(self.place_by_name(rows))

    def place_by_name(self, rows: RowNumbers) -> int:
        """The place in `rows` of the one whose name comes first."""
        return 0 if len(rows) == 1 else int(self.name_order(rows).argmin())

    def name_order(self, rows: RowNumbers) -> Ints:
        """Numbers that sort as the rows' names do."""
        return self._name_order.places(rows)

    def _allocate(self, size: int) -> None:
        super()._allocate(size)
        # Each column is kept with the node generation at which it last had no unknown row.
        self._cached: dict[Hashable, tuple[NDArray[np.int8], int | None]] = {}
        self._derived: dict[Hashable, Any] = {}
        self._kept: dict[Hashable, Any] = {}
        self._domains: dict[str, Domains] = {}

    def _clear(self, row: int) -> None:
        super()._clear(row)
        for cached, _ in self._cached.values():
            cached[row] = _UNKNOWN
        for domains in self._domains.values():
            domains.write(row, None)
        self._derived.clear()

    def _write_offer(self, row: int, node: NodeRecord) -> None:
        super()._write_offer(row, node)
        for domains in self._domains.values():
            domains.write(row, node)
