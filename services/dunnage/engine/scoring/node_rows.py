"""The nodes' amounts as NumPy arrays, with one row for each node and one contiguous array for each resource.

A change only notes the node's name. `refresh` rewrites the noted rows, so a state that nobody ranks pays
nothing for them. Rows are reused, so a row's number means nothing: ties are broken by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.model.amounts import limits, watermarks
from dunnage.engine.model.indexes import count
from dunnage.engine.scoring.name_order import NameOrder
from dunnage.engine.usage.accounts import Accounts
from dunnage_schemas.limits import MAX_DEVICES, MAX_FLEET_RESOURCES
from dunnage_schemas.model import Metric
from dunnage_schemas.policy import Policy
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import NodeRecord

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Scores = NDArray[np.floating[Any]]
RowNumbers = NDArray[np.intp]
# Every row, a run of them, or some by number.
Rows = slice | RowNumbers
EVERY_ROW = slice(None)

# Sums are exact in the accounts and capped here, which can only hide room, never invent it.
CEILING = 2**61


@dataclass(slots=True)
class Resource:
    """One resource on every row, in base units. All are zero where a node lacks it."""

    # Capacity times ratio.
    limit: Ints
    reserved: Ints
    # As in `Account`: the part of `reserved` that nothing uses, and the part of that which is failover room.
    set_aside: Ints
    standby: Ints
    # The part of `reserved` that daemons have.
    overhead: Ints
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
        blank = cls(*(np.zeros(size, np.int64) for _ in range(11)))
        blank.watermark[:] = blank.max_request[:] = CEILING
        return blank


class NodeRows:
    def __init__(self, nodes: Mapping[str, NodeRecord], accounts: Accounts) -> None:
        self.accounts = accounts
        self.policy = Policy()
        # The node on each row, if any.
        self.nodes: list[NodeRecord | None] = []
        self.row_of: dict[str, int] = {}
        # Counts refreshes that found a change. `row_generations` holds its value at each row's last one.
        self.generation = 0
        # Counts the changes to the rows' node records, but not those to their load.
        self.node_generation = 0
        # The values of nodes' metrics, by metric and project and then by node.
        self.metrics: dict[tuple[str, str | None], dict[str, float]] = {}
        # The state counts here the resources that its nodes and pools name, also before a refresh.
        self.known_resources: dict[str, int] = {}
        # The nodes that wait for their turn in a maintenance.
        self.due_nodes: set[str] = set()
        self._source = nodes
        self._stale: set[str] = set()
        self._allocate(0)

    def __len__(self) -> int:
        """The number of rows, some of them spare."""
        return len(self.nodes)

    def touch(self, node: str) -> None:
        """Note that a node's load has changed. A node without a row is either unknown or noted already."""
        if node in self.row_of:
            self._stale.add(node)

    def enter(self, node: str, present: bool) -> None:
        """Note that a node's record was added or removed."""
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

    def set_due(self, node: str, due: bool) -> None:
        (self.due_nodes.add if due else self.due_nodes.discard)(node)
        self.touch(node)

    def follow(self, policy: Policy) -> None:
        reset = policy.watermark != self.policy.watermark
        self.policy = policy
        if reset:
            self._allocate(len(self))

    def refresh(self) -> None:
        if not self._stale:
            return
        all_fit_again = self._omits and len(self.known_resources) <= MAX_FLEET_RESOURCES
        if len(self._source) > len(self) or all_fit_again:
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

    def _allocate(self, size: int) -> None:
        self.nodes, self.row_of = [None] * size, {}
        self.present: Mask = np.zeros(size, np.bool_)
        # Ready, with no fault, and neither cordoned nor drained.
        self.open: Mask = np.zeros(size, np.bool_)
        self.due: Mask = np.zeros(size, np.bool_)
        # How many slots and workloads but daemons are charged there, and how many of those are migratable.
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
        # What is free on each partly used device, a line for each. It is stale on rows without devices.
        self.device_gaps: dict[str, NDArray[np.int16]] = {}
        # The resources for which some node has had a `max_request`.
        self.capped_resources: set[str] = set()
        # Whether some node has had slots or failover room.
        self.sets_aside = False
        self._absent = Resource.blank(size)
        self._numbers = np.arange(size)
        self._spare = list(range(size - 1, -1, -1))
        self._name_order = NameOrder(self.row_of, size)
        self._stale.update(self._source)

    def _release(self, name: str) -> None:
        row = self.row_of.pop(name)
        self._clear(row)
        self._spare.append(row)
        self._name_order.remove(name)

    def _clear(self, row: int) -> None:
        if node := self.nodes[row]:
            for name in (*node.capacity, *node.devices):
                count(self._offered_by, name, -1)
                if (column := self.resources.get(name)) is None:
                    continue
                column.limit[row] = column.reserved[row] = column.overhead[row] = column.load[row] = 0
                column.devices[row] = column.unused[row] = column.widest[row] = 0
                column.set_aside[row] = column.standby[row] = 0
                column.watermark[row] = column.max_request[row] = CEILING
        self.nodes[row] = None
        self.present[row] = self.open[row] = self.due[row] = False
        self.population[row] = self.movable[row] = 0
        self.row_generations[row] = self.generation
        self.node_generation += 1

    def _write(self, node: NodeRecord) -> None:
        row = self.row_of.get(node.name)
        if row is None:
            row = self.row_of[node.name] = self._spare.pop()
            self._name_order.add(node.name)
        if self.nodes[row] is not node:
            self._clear(row)
            self._write_offer(row, node)
        account = self.accounts.of(node.name)
        self.row_generations[row] = self.generation
        self.population[row] = len(account.residents) + len(account.reservations) + account.slots
        self.movable[row] = account.movable
        self.sets_aside = self.sets_aside or bool(account.set_aside)
        self.due[row] = node.name in self.due_nodes
        for name in (*node.capacity, *node.devices):
            if column := self.resources.get(name):
                if self.sets_aside:
                    column.set_aside[row] = min(account.set_aside.get(name, 0), CEILING)
                    column.standby[row] = min(account.standby.get(name, 0), CEILING)
                column.reserved[row] = min(account.reserved.get(name, 0), CEILING)
                column.overhead[row] = min(account.overhead.get(name, 0), CEILING)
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
