"""The nodes as NumPy columns, one contiguous array per resource.

A change only notes the node's name. `refresh` rewrites the noted rows, so a state that nobody ranks pays
nothing for its columns. Rows are reused, so a row's number means nothing: ties are broken by name.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.model.amounts import limits, watermarks
from dunnage.engine.model.indexes import count
from dunnage.engine.scoring.domains import Domains
from dunnage.engine.scoring.name_order import NameOrder
from dunnage.engine.usage.accounts import Account, Accounts
from dunnage_schemas.limits import MAX_DEVICES, MAX_FLEET_RESOURCES
from dunnage_schemas.model import Metric
from dunnage_schemas.policy import Policy
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import NodeRecord

T = TypeVar("T")
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Scores = NDArray[np.floating[Any]]
RowNumbers = NDArray[np.intp]
# Every row, a run of them, or some by number.
Rows = slice | RowNumbers
EVERY_ROW = slice(None)

# Sums are exact in the accounts and capped here, which can only hide room, never invent it.
CEILING = 2**61
_MAX_CACHED = 512
_UNKNOWN = -1


@dataclass(slots=True)
class Resource:
    """One resource on every row, in base units. All are zero where a node lacks it."""

    # Capacity times ratio.
    limit: Ints
    reserved: Ints
    # As `Account.load`, and the watermark that it is compared with: CEILING where none applies.
    load: Ints
    watermark: Ints
    # How many devices there are, how many of them are unused, and the most that is free on any one.
    devices: Ints
    unused: Ints
    widest: Ints
    # The most that one workload may have: CEILING where there is no such limit.
    max_request: Ints

    @classmethod
    def blank(cls, size: int) -> "Resource":
        blank = cls(*(np.zeros(size, np.int64) for _ in range(8)))
        blank.watermark[:] = blank.max_request[:] = CEILING
        return blank


class Columns:
    def __init__(self, nodes: Mapping[str, NodeRecord], accounts: Accounts) -> None:
        self.accounts = accounts
        self.policy = Policy()
        # The node on each row, if any.
        self.nodes: list[NodeRecord | None] = []
        self.row_of: dict[str, int] = {}
        # Counts refreshes that found a change. `row_generations` holds its value at each row's last one.
        self.generation = 0
        # Counts changes to the rows' node records.
        self.layout = 0
        # The values of nodes' metrics, by metric and project and then by node.
        self.metrics: dict[tuple[str, str | None], dict[str, float]] = {}
        # The state counts here the resources that its nodes and pools name, also before a refresh.
        self.known_resources: dict[str, int] = {}
        self._source = nodes
        self._stale: set[str] = set()
        self._allocate(0)

    def __len__(self) -> int:
        """The number of rows, some of them spare."""
        return len(self.nodes)

    def touch(self, node: str) -> None:
        """A node without a row is either unknown, or noted already."""
        if node in self.row_of:
            self._stale.add(node)

    def enter(self, node: str, present: bool) -> None:
        """Its record comes or goes."""
        if present or node in self.row_of:
            self._stale.add(node)
        else:
            self._stale.discard(node)

    def measure(self, node: str, metric: Metric, present: bool) -> None:
        values = self.metrics.setdefault((metric.name, metric.project), {})
        if present:
            values[node] = metric.value
        else:
            values.pop(node, None)
            if not values:
                del self.metrics[metric.name, metric.project]
        self.touch(node)

    def follow(self, policy: Policy) -> None:
        reset = policy.watermark != self.policy.watermark
        self.policy = policy
        if reset:
            self._allocate(len(self))

    def refresh(self) -> None:
        if not self._stale:
            return
        if len(self._source) > len(self) or (
            self._omits and len(self.known_resources) <= MAX_FLEET_RESOURCES
        ):
            self._allocate(len(self._source) * 9 // 8 + 8)
        self.generation += 1
        stale, self._stale = self._stale, set()
        for name in [name for name in stale if name not in self._source and name in self.row_of]:
            self._release(name)
        for name in stale:
            if node := self._source.get(name):
                self._write(node)
        if len(self.resources) > len(self._offered_by):
            for name in self.resources.keys() - self._offered_by.keys():
                del self.resources[name]
                self.device_resources.discard(name)
                self.device_gaps.pop(name, None)
                self.capped_resources.discard(name)

    def resource(self, name: str) -> Resource:
        return self.resources.get(name, self._absent)

    def use(self) -> Scores:
        """The largest share that is reserved of a row's CPU, memory and devices.

        Other resources count only on a node that has none of these: a full network card does not make a
        node well used.
        """
        main, other, has_main = np.zeros(len(self)), np.zeros(len(self)), np.zeros(len(self), np.bool_)
        for name, column in self.resources.items():
            use = other
            if name in ("cpu", "memory") or name in self.device_resources:
                use, has_main = main, has_main | (column.limit > 0)
            np.maximum(use, column.reserved / np.maximum(column.limit, 1), out=use)
        return np.where(has_main, main, other)

    def fullness(self) -> Scores:
        """The larger of the shares that are reserved of a row's CPU and memory."""
        both = self.resource("cpu"), self.resource("memory")
        fullness: Scores = np.maximum(*(one.reserved / np.maximum(one.limit, 1) for one in both))
        return fullness

    def name(self, row: int) -> str:
        node = self.nodes[row]
        assert node is not None
        return node.name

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
        if whole_at != self.layout:
            for row in self._numbers[rows][column[rows] == _UNKNOWN].tolist():
                node = self.nodes[row]
                column[row] = min(value(node), 127) if node else 0
            if rows is EVERY_ROW:
                self._cached[key] = column, self.layout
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

    def place_by_name(self, rows: RowNumbers, rank: int = 0) -> int:
        """The place in `rows` of the one that would stand at `rank` in the order of their names."""
        if len(rows) == 1:
            return 0
        order = self.name_order(rows)
        return int(np.argpartition(order, rank)[rank] if rank else order.argmin())

    def name_order(self, rows: RowNumbers) -> Ints:
        """Numbers that sort as the rows' names do."""
        return self._alphabet.places(rows)

    def _allocate(self, size: int) -> None:
        self.nodes, self.row_of = [None] * size, {}
        self.present: Mask = np.zeros(size, np.bool_)
        # Ready, with no fault, and neither cordoned nor drained.
        self.open: Mask = np.zeros(size, np.bool_)
        # How many workloads but daemons are charged there, and how many of those are migratable.
        self.population: Ints = np.zeros(size, np.int64)
        self.movable: Ints = np.zeros(size, np.int64)
        self.row_generations: Ints = np.full(size, self.generation + 1, np.int64)
        self.resources: dict[str, Resource] = {}
        # How many rows have each resource. A column goes with the last of them.
        self._offered_by: dict[str, int] = {}
        # Whether a resource has no column, and so counts as absent. Only data from before the limit has one.
        self._omits = False
        # The resources that some node has had as devices.
        self.device_resources: set[str] = set()
        # What is free on each partly used device, a line for each, padded with zeros. Stale without devices.
        self.device_gaps: dict[str, NDArray[np.int16]] = {}
        # The resources for which some node has had a `max_request`.
        self.capped_resources: set[str] = set()
        self._absent = Resource.blank(size)
        self._numbers = np.arange(size)
        self._spare = list(range(size - 1, -1, -1))
        # Each with the layout at which it last had no unknown row.
        self._cached: dict[Hashable, tuple[NDArray[np.int8], int | None]] = {}
        self._derived: dict[Hashable, Any] = {}
        self._domains: dict[str, Domains] = {}
        self._alphabet = NameOrder(self.row_of, size)
        self._stale.update(self._source)

    def _release(self, name: str) -> None:
        row = self.row_of.pop(name)
        self._clear(row)
        self._spare.append(row)
        self._alphabet.remove(name)

    def _clear(self, row: int) -> None:
        if node := self.nodes[row]:
            for name in (*node.capacity, *node.devices):
                count(self._offered_by, name, -1)
                if (column := self.resources.get(name)) is None:
                    continue
                column.limit[row] = column.reserved[row] = column.load[row] = 0
                column.devices[row] = column.unused[row] = column.widest[row] = 0
                column.watermark[row] = column.max_request[row] = CEILING
        self.nodes[row] = None
        self.present[row] = self.open[row] = False
        self.population[row] = self.movable[row] = 0
        self.row_generations[row] = self.generation
        for cached, _ in self._cached.values():
            cached[row] = _UNKNOWN
        for domains in self._domains.values():
            domains.write(row, None)
        self._derived.clear()
        self.layout += 1

    def _write(self, node: NodeRecord) -> None:
        row = self.row_of.get(node.name)
        if row is None:
            row = self.row_of[node.name] = self._spare.pop()
            self._alphabet.add(node.name)
        if self.nodes[row] is not node:
            self._clear(row)
            self._write_offer(row, node)
        account = self.accounts.of(node.name)
        self.row_generations[row] = self.generation
        self.population[row] = len(account.residents) + len(account.reservations)
        self.movable[row] = account.movable
        for name in (*node.capacity, *node.devices):
            if column := self.resources.get(name):
                column.reserved[row] = min(account.reserved.get(name, 0), CEILING)
                column.load[row] = min(account.load(name), CEILING)
        # A node that was stored with more devices than the limit offers none, since accounts may omit them.
        followed = sum(node.devices.values()) <= MAX_DEVICES
        for name, devices in node.devices.items():
            if name not in self.resources:
                continue
            used = [account.devices.get((name, number), 0) for number in range(devices * followed)]
            self.resources[name].unused[row] = used.count(0)
            self.resources[name].widest[row] = max(0, WHOLE - min(used, default=WHOLE))
            self._write_gaps(name, row, [WHOLE - amount for amount in used if 0 < amount < WHOLE])

    def _write_gaps(self, name: str, row: int, gaps: list[int]) -> None:
        lines = self.device_gaps.get(name)
        if lines is None or len(lines) < len(gaps):
            grown = self.device_gaps[name] = np.zeros((len(gaps), len(self)), np.int16)
            if lines is not None:
                grown[: len(lines)] = lines
            lines = grown
        lines[:, row] = gaps + [0] * (len(lines) - len(gaps))

    def _write_offer(self, row: int, node: NodeRecord) -> None:
        self.nodes[row] = node
        self.present[row] = True
        for domains in self._domains.values():
            domains.write(row, node)
        self.open[row] = node.ready and not (node.cordoned or node.drain or node.fault)
        for name, limit in limits(node).items():
            count(self._offered_by, name, 1)
            if name not in self.resources:
                crowded = min(len(self.resources) + 1, len(self.known_resources)) > MAX_FLEET_RESOURCES
                if crowded and name not in ("cpu", "memory"):
                    self._omits = True
                    continue
                self.resources[name] = Resource.blank(len(self))
            self.resources[name].limit[row] = min(limit, CEILING)
            if name in node.max_request:
                self.resources[name].max_request[row] = node.max_request[name]
                self.capped_resources.add(name)
        for name, watermark in watermarks(node, self.policy.watermark).items():
            if name in self.resources:
                self.resources[name].watermark[row] = min(watermark, CEILING)
        for name, devices in node.devices.items():
            if name in self.resources:
                self.resources[name].devices[row] = devices
                self.device_resources.add(name)
