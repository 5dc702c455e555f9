"""Counts the room that workloads could find, so that planners can skip searches that must fail.

It may overestimate the room but never underestimates it, so it changes no plan.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from dunnage.engine.model.amounts import least_charge
from dunnage.engine.model.matching import Tags
from dunnage.engine.model.shape import Shape, shape_of, terms_of
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import EVERY_ROW, Ints, Mask
from dunnage.engine.scoring.steps import Filter, filters
from dunnage.engine.scoring.steps.weighers import crowds_devices
from dunnage.engine.state import State
from dunnage_schemas.model import Group
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import WorkloadRecord

# The nodes that count: all, or those worth filling from a node in a pool, or from a node in none.
Reach = Literal["any", "pooled", "unpooled"]

# Each of these judges a node by itself, and adding workloads to a node never makes it pass.
_LOCAL: tuple[Filter, ...] = (
    filters.Readiness(),
    filters.Selectors(),
    filters.NodeAffinity(),
    filters.Traits(),
    filters.Taints(),
    filters.Capacity(),
    filters.MaxRequest(),
    filters.Ports(),
    filters.Groups(),
)
# More nodes than this are plenty, and are not listed.
_FEW = 256


class Need(NamedTuple):
    """The part of what a workload asks of a node that other nodes have no say in."""

    shape: Shape
    # Whether the room ends at the watermark.
    soft: bool
    reach: Reach


def need_of(state: State, workload: WorkloadRecord, *, soft: bool = False, reach: Reach = "any") -> Need:
    shape = Shape(
        least_charge(workload),
        terms_of(workload.selector),
        workload.traits,
        workload.forbidden_traits,
        workload.tolerations,
        workload.group and _binding(workload.group),
        node_affinity=workload.node_affinity,
        ports=workload.ports,
        tolerates_cordon=workload.tolerates_cordon,
        tolerates_unready=workload.tolerates_unready,
        daemon=workload.daemon,
        urgent=bool(state.policy.failover),
    )
    if workload.project in state.accounts.slots.sizes:
        shape = shape._replace(tags=Tags(workload.project), slot=shape_of(workload).slot)
    return Need(shape, soft and not workload.ballast, reach)


def _binding(group: Group) -> Group | None:
    """The group, if it limits where a workload can go. An affinity group can move as a whole."""
    return group if group.policy == "anti-affinity" else None


def within(state: State, reach: Reach) -> Mask:
    """The rows in reach: from a pool, nodes in use or in no pool; from outside, only nodes that are both."""
    nodes, pools = state.columns, frozenset(state.pools)
    if reach == "any":
        return nodes.present
    fixed = nodes.where(("unpooled", pools), lambda node: node.pool not in pools, EVERY_ROW)
    in_use: Mask = nodes.population > 0
    return in_use | fixed if reach == "pooled" else in_use & fixed


def free(nodes: Columns, resource: str, *, soft: bool = False) -> Ints:
    column = nodes.resource(resource)
    room = column.limit - column.reserved
    if soft:
        room = np.minimum(room, column.watermark - column.load)
    return room.clip(0)


class Room:
    """The room on the nodes. It holds until the state changes."""

    def __init__(self, state: State) -> None:
        self._state, self._nodes = state, state.columns
        self._free: dict[tuple[str, bool], Ints] = {}
        self._within: dict[Reach, Mask] = {}
        self._has_size: dict[tuple[Resources, bool, Reach], bool] = {}
        # Up to two nodes with room that no device is owed, or None if no device is free anywhere.
        self._uncrowded: dict[tuple[Resources, Reach], set[str] | None] = {}
        self._few_rows: dict[Need, frozenset[int] | None] = {}

    def meets(self, need: Need) -> bool:
        self._nodes.refresh()
        return self._may_hold(need.shape.charge, need.soft, need.reach) and self._few(need) != frozenset()

    def is_short(
        self, node: str, workloads: Sequence[WorkloadRecord], *, soft: bool, reach: Reach = "any"
    ) -> bool:
        """Whether the other nodes certainly cannot take all these workloads of one node."""
        state = self._state
        self._nodes.refresh()
        for workload in workloads:
            if not self._may_hold(least_charge(workload), soft and not workload.ballast, reach):
                return True
        counts = Counter(need_of(state, workload, soft=soft, reach=reach) for workload in workloads)
        # A workload with as many nodes to choose from as there are workloads always finds one that is left.
        own = {self._nodes.row_of.get(node)}
        listed = ((need, rows - own) for need in counts if (rows := self._few(need)) is not None)
        scarce = {need: rows for need, rows in listed if len(rows) < len(workloads)}
        for rows in sorted({*scarce.values(), frozenset().union(*scarce.values())}, key=len):
            confined = {need: counts[need] for need in scarce if scarce[need] <= rows}
            if confined and not (rows and self._may_share(rows, confined)):
                return True
        return False

    def only_beside_devices(self, workload: WorkloadRecord, reach: Reach) -> bool:
        """Whether all the room that other nodes have for a workload is owed to their free devices."""
        size = least_charge(workload)
        if (size, reach) not in self._uncrowded:
            crowded = crowds_devices(self._nodes, Shape(size), EVERY_ROW)
            rows = None if crowded is None else np.flatnonzero(self._holding(size, False, reach) & ~crowded)
            self._uncrowded[size, reach] = None if rows is None else set(map(self._nodes.name, rows[:2]))
        return self._uncrowded[size, reach] in (set(), {workload.node})

    def _may_share(self, rows: Collection[int], counts: Mapping[Need, int]) -> bool:
        """Whether the rows have the sum of what is needed, and enough slots of each size."""
        soft, total = all(need.soft for need in counts), Counter[str]()
        sizes = [(dict(need.shape.charge.items()), count) for need, count in counts.items()]
        for size, count in sizes:
            total.update({name: amount * count for name, amount in size.items()})
        left = [{name: self._free_of(name, soft).item(row) for name in total} for row in rows]
        if any(sum(room[name] for room in left) < amount for name, amount in total.items()):
            return False
        for need, count in counts.items():
            group = need.shape.group
            if group and group.policy == "anti-affinity" and count > group.max_per_node * len(rows):
                return False
        smallest = {name: min(size.get(name, 0) for size, _ in sizes) for name in total}
        for least in (smallest, *(size for size, _ in sizes)):
            asked = [(name, amount) for name, amount in least.items() if amount]
            needed = sum(count for size, count in sizes if all(size.get(n, 0) >= a for n, a in asked))
            if asked and sum(min(room[name] // amount for name, amount in asked) for room in left) < needed:
                return False
        return True

    def _free_of(self, resource: str, soft: bool) -> Ints:
        if (resource, soft) not in self._free:
            set_aside = self._nodes.resource(resource).set_aside
            self._free[resource, soft] = free(self._nodes, resource, soft=soft) + set_aside
        return self._free[resource, soft]

    def _holding(self, size: Resources, soft: bool, reach: Reach) -> Mask:
        if reach not in self._within:
            self._within[reach] = within(self._state, reach)
        fits = self._within[reach]
        for name, amount in size.items():
            fits = fits & (self._free_of(name, soft) >= amount)
        return fits

    def _may_hold(self, size: Resources, soft: bool, reach: Reach) -> bool:
        if (known := self._has_size.get((size, soft, reach))) is None:
            known = self._has_size[size, soft, reach] = bool(self._holding(size, soft, reach).any())
        return known

    def meeting(self, need: Need) -> Mask:
        fits = self._holding(need.shape.charge, need.soft, need.reach)
        for step in _LOCAL:
            passed = step.passes(self._nodes, need.shape, EVERY_ROW)
            if passed is not None and not (fits := fits & passed).any():
                break
        return fits

    def _few(self, need: Need) -> frozenset[int] | None:
        """The rows that meet a need, unless they are plenty."""
        if need not in self._few_rows:
            fits = self.meeting(need)
            few = np.count_nonzero(fits) <= _FEW
            self._few_rows[need] = frozenset(fits.nonzero()[0].tolist()) if few else None
        return self._few_rows[need]
