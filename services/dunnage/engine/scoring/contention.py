"""How much of each node's free room is needed by the workloads that cannot go just anywhere.

A selection needs what its waiting workloads ask for, and what more of its kind would ask for if the fleet
filled up in its present proportions. Its pressure is that need over the usable room on its nodes, in the
scarcest resource, and more where replicas would find that room on one node only.
A node's contention is the sum of the pressures of the selections that may use it.

The room is summed in whole numbers, and kept up from the rows that change, so it always equals a recount.
Between two decisions only a row or two change, for which plain arithmetic is much quicker than NumPy.
"""

from dataclasses import dataclass, field
from math import ceil
from weakref import proxy

import numpy as np

from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import EVERY_ROW, Ints, Mask, Rows, Scores
from dunnage.engine.scoring.steps.filters import Taints, confined
from dunnage.engine.usage.selections import Requests, Selection
from dunnage_schemas.quantities import Resources

# Pressure is counted in this many parts, so that in a large fleet most placements change none.
_PARTS = 64
_MAX_PRESSURE = 4
# A fleet is not expected to take more than this many times its present load.
_MAX_GROWTH = 16.0
# Larger amounts count as this much, so that sums over all nodes do not overflow.
_MAX_AMOUNT = 2**44


@dataclass(slots=True)
class _Supply:
    """One resource on the open rows."""

    free: Ints
    total_free: int
    total_limit: int
    largest: int


@dataclass(slots=True)
class _Need:
    """What one selection needs of one resource."""

    name: str
    supply: _Supply
    # What a typical workload asks for, and what the placed and the waiting ones do in all.
    size: int
    placed: int
    waiting: int
    # What is free on those of the selection's rows where a typical workload fits.
    room: int = 0


@dataclass(slots=True)
class _Claim:
    """One selection's claim on the rows that it may use."""

    rows: Mask
    # The kinds of device that its workloads ask for.
    devices: frozenset[str]
    needs: list[_Need] = field(default_factory=list)
    has_replicas: bool = False
    # The pressure that was last computed, in parts.
    pressure: int = 0

    def usable(self) -> Mask:
        usable = self.rows
        for need in self.needs:
            usable = usable & (need.supply.free >= need.size)
        return usable

    def recount(self) -> None:
        usable = self.usable()
        for need in self.needs:
            need.room = int(need.supply.free.dot(usable))

    def count(self, free: dict[str, int], sign: int) -> None:
        """Add or subtract one of its rows."""
        for need in self.needs:
            if free[need.name] < need.size:
                return
        for need in self.needs:
            need.room += sign * free[need.name]

    def pressure_after(self, charge: dict[str, int]) -> int:
        if (growth := self._growth(charge)) is None:
            return 0
        highest = 0.0
        for need in self.needs:
            left = need.room - charge.get(need.name, 0)
            if (ratio := (need.waiting + need.placed * growth) / (left if left > 0 else 1)) > highest:
                highest = ratio
        return _parts(highest)

    def extra_after(self, charge: dict[str, int], pressure: int) -> Ints | None:
        """The extra pressure if one row has most of the room, where the replicas would all end up.

        The other rows must then hold half of the need.
        """
        extra: Ints | None = None
        for need in self.needs if self.has_replicas and pressure else ():
            if need.room >= 2 * need.supply.largest:
                continue
            usable = self.usable()
            free = need.supply.free * usable
            if 2 * (most := int(free.max())) > need.room > most:
                half = (need.waiting + need.placed * (self._growth(charge) or 0)) / 2
                more = _parts(half / max(need.room - most - charge.get(need.name, 0), 1)) - pressure
                part = (usable & (free < most)) * max(more, 0)
                extra = part if extra is None else np.maximum(extra, part)
        return extra

    def _growth(self, charge: dict[str, int]) -> float | None:
        """How many times its present load the fleet can still take, in the resources that these ask for.

        It is None if they use a device that the charge has none of, since `spare-devices` then guards them.
        """
        if self.devices and not all(map(charge.get, self.devices)):
            return None
        growth = _MAX_GROWTH
        for need in self.needs:
            free = need.supply.total_free
            if (own := free / (need.supply.total_limit - free or 1)) < growth:
                growth = own
        return growth


def _parts(pressure: float) -> int:
    return ceil(min(pressure, _MAX_PRESSURE) * _PARTS)


class Contention:
    """Computes each row's contention. It is valid until a node's record changes."""

    def __init__(self, nodes: Columns) -> None:
        # The columns keep this object, and a cycle would keep them alive long after their state.
        self._nodes: Columns = proxy(nodes)
        self._generation = nodes.generation
        self._supplies: dict[str, _Supply] = {}
        # The selections that have been looked at. Those that may use every open node have no claim.
        self._common: set[Selection] | None = None
        self._claims: dict[Selection, _Claim] = {}
        # The sum of the claims' pressures on each row, and the highest of those if it is known.
        self._sums: Ints = np.zeros(len(nodes), np.int64)
        self._highest: int | None = 0

    def after(self, charge: Resources, above: float, rows: Rows) -> Scores | None:
        """Each row's contention if it took this charge, or None if no row's would be `above` a level."""
        self._follow_nodes()
        self._follow_workloads()
        if not self._claims:
            return None
        amounts = dict(charge.items())
        pressures = [claim.pressure_after(amounts) for claim in self._claims.values()]
        pressed = list(zip(self._claims.values(), pressures, strict=True))
        possible = (claim.extra_after(amounts, pressure) for claim, pressure in pressed)
        extras = [extra for extra in possible if extra is not None]
        if not extras and sum(pressures) <= above * _PARTS:
            return None
        for claim, pressure in pressed:
            self._set_pressure(claim, pressure)
        if self._highest is None:
            self._highest = int(self._sums.max(initial=0))
        if not extras and self._highest <= above * _PARTS:
            return None
        return sum(extras, self._sums)[rows] / _PARTS

    def _set_pressure(self, claim: _Claim, pressure: int) -> None:
        if pressure != claim.pressure:
            self._sums += claim.rows * (pressure - claim.pressure)
            claim.pressure, self._highest = pressure, None

    def _follow_nodes(self) -> None:
        nodes, since = self._nodes, self._generation
        self._generation = nodes.generation
        if since == self._generation or not self._supplies:
            return
        rows = (nodes.row_generations > since).nonzero()[0]
        if len(rows) <= 8 + len(self._sums) // 256:
            for row in rows.tolist():
                if nodes.open[row]:
                    self._follow_row(row)
            return
        for name, supply in self._supplies.items():
            supply.free = self._free(name)
            supply.total_free = int(supply.free.sum())
        for claim in self._claims.values():
            claim.recount()

    def _follow_row(self, row: int) -> None:
        old, new = {}, {}
        for name, supply in self._supplies.items():
            column = self._nodes.resource(name)
            free = min(max(column.limit.item(row) - column.reserved.item(row), 0), _MAX_AMOUNT)
            old[name], new[name] = supply.free.item(row), free
            supply.free[row] = free
            supply.total_free += free - old[name]
        # A row is written again when a placement that was counted in a speculation comes from the log.
        if old == new:
            return
        for claim in self._claims.values():
            if claim.rows.item(row):
                claim.count(old, -1)
                claim.count(new, 1)

    def _free(self, name: str) -> Ints:
        column = self._nodes.resource(name)
        free: Ints = (column.limit - column.reserved).clip(0, _MAX_AMOUNT) * self._nodes.open
        return free

    def _supply(self, name: str) -> _Supply:
        if name not in self._supplies:
            free = self._free(name)
            limit = self._nodes.resource(name).limit.clip(0, _MAX_AMOUNT) * self._nodes.open
            self._supplies[name] = _Supply(free, int(free.sum()), int(limit.sum()), int(limit.max()))
        return self._supplies[name]

    def _follow_workloads(self) -> None:
        selections = self._nodes.accounts.selections
        if not (changed := selections.take_changes()) and self._common is not None:
            return
        known, self._common = self._common or set(), selections.common()
        for selection in known - self._common:
            if claim := self._claims.pop(selection, None):
                self._set_pressure(claim, 0)
        for selection in (new := self._common - known):
            if (rows := self._rows_of(selection)) is not None:
                self._claims[selection] = _Claim(
                    rows, selection[1].intersection(self._nodes.device_resources)
                )
        for selection in changed | new:
            if claim := self._claims.get(selection):
                self._measure(claim, selections.requests[selection], selection[1])

    def _rows_of(self, selection: Selection) -> Mask | None:
        """The rows that a selection may use. It is None if that is every open row, or no row."""
        nodes, (shape, asked) = self._nodes, selection
        rows = confined(nodes, shape)
        if not (nodes.open & ~rows).any():
            return None
        rows = rows & Taints().passes(nodes, shape, EVERY_ROW)
        for name in asked:
            rows &= nodes.resource(name).limit > 0
        return rows if rows.any() else None

    def _measure(self, claim: _Claim, requests: Requests, asked: frozenset[str]) -> None:
        old, claim.needs, claim.has_replicas = claim.needs, [], requests.replicas > 0
        for name in sorted(asked):
            supply = self._supply(name)
            if (summary := requests.summary(name, supply.largest)) is not None:
                claim.needs.append(_Need(name, supply, *summary))
        if [(need.name, need.size) for need in old] != [(need.name, need.size) for need in claim.needs]:
            claim.recount()
        else:
            for need, before in zip(claim.needs, old, strict=True):
                need.room = before.room
