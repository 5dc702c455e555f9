"""How much of each node's free room is needed by the workloads that cannot go just anywhere.

A selection needs what its waiting workloads ask for, and what more of its kind would ask for if the fleet
filled up in its present proportions. Its pressure is that need over the usable room on its nodes, in the
scarcest resource. A node's contention is the sum of the pressures of the selections that may use it.

The sums are whole numbers, and are kept up from the rows that change, so they always equal a recount.
"""

from collections import Counter
from typing import TypeVar
from weakref import proxy

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.columns import EVERY_ROW, Columns, Ints, Mask, Rows, Scores
from dunnage.engine.selections import Requests, Selection
from dunnage.engine.steps.filters import Taints, confined
from dunnage_schemas.quantities import Resources

T = TypeVar("T", bound=np.generic)

# Pressure is counted in this many parts, so that in a large fleet most placements change none.
_PARTS = 64
_MAX_PRESSURE = 4
# A fleet is not expected to take more than this many times its present load.
_MAX_GROWTH = 16
# Larger amounts count as this much, so that sums over all nodes do not overflow.
_MAX_AMOUNT = 2**44


class Contention:
    """It holds until a node's record changes. Its arrays have a line for each selection."""

    def __init__(self, nodes: Columns) -> None:
        # The columns keep this object, and a cycle would keep them alive long after their state.
        self._nodes: Columns = proxy(nodes)
        self._clock = nodes.clock
        self._names = sorted(nodes.resources)
        self._columns = [nodes.resources[name] for name in self._names]
        self._devices = [
            (place, name) for place, name in enumerate(self._names) if name in nodes.device_resources
        ]
        self._lines: dict[Selection, int] = {}
        # The selections that have been looked at. Those that may use every node have no line.
        self._common: set[Selection] | None = None
        # What is free on each open row, by resource, and the sums of that and of what the open rows offer.
        self._free = self._free_on(EVERY_ROW)
        self._total_free = self._free.sum(1)
        limits = [np.minimum(column.limit, _MAX_AMOUNT) * nodes.open for column in self._columns]
        self._total_limit = np.array([limit.sum() for limit in limits], np.int64)
        self._largest = [int(limit.max(initial=0)) for limit in limits]
        # By line: the rows that it may use.
        self._members: Mask = np.zeros((0, len(nodes)), np.bool_)
        # By line and resource: the size of a typical workload, the room on the rows where one of that size
        # fits, and what its placed and its waiting workloads ask for.
        self._size, self._room = np.zeros((2, 0, len(self._names)), np.int64)
        self._placed, self._waiting = np.zeros((2, 0, len(self._names)))
        # Each line's pressure when it was last asked for, and their sums on each row, in parts.
        self._pressures: Ints = np.zeros(0, np.int64)
        self._sums: Ints = np.zeros(len(nodes), np.int64)
        self._highest = 0

    def after(self, charge: Resources, above: float, rows: Rows) -> Scores | None:
        """Each row's contention if it took this charge, or None if no row's would be `above` a level.

        A selection that asks for a device counts only if the charge has that device too.
        """
        self._follow_workloads()
        if not self._lines:
            return None
        growth = self._total_free / np.maximum(self._total_limit - self._total_free, 1)
        growth = np.where(self._size > 0, growth, _MAX_GROWTH).min(1, initial=_MAX_GROWTH, keepdims=True)
        left = self._room - [min(charge.get(name, 0), _MAX_AMOUNT) for name in self._names]
        ratios = (self._waiting + self._placed * growth) / np.maximum(left, 1)
        for place, name in self._devices:
            if not charge.get(name):
                ratios[self._size[:, place] > 0] = 0
        pressures = np.ceil(np.minimum(ratios.max(1), _MAX_PRESSURE) * _PARTS).astype(np.int64)
        if pressures.sum() <= above * _PARTS:
            return None
        if len(changed := (pressures != self._pressures).nonzero()[0]):
            for line in changed.tolist():
                self._set_pressure(line, pressures[line])
            self._highest = self._sums.max(initial=0)
        return None if self._highest <= above * _PARTS else self._sums[rows] / _PARTS

    def _set_pressure(self, line: int, pressure: int) -> None:
        self._sums += self._members[line] * (pressure - self._pressures[line])
        self._pressures[line] = pressure

    def _free_on(self, rows: Rows) -> Ints:
        free = np.array([column.limit[rows] - column.reserved[rows] for column in self._columns], np.int64)
        opened = self._nodes.open[rows]
        clipped: Ints = np.minimum(np.maximum(free, 0), _MAX_AMOUNT).reshape(len(free), len(opened)) * opened
        return clipped

    def _follow_workloads(self) -> None:
        selections = self._nodes.accounts.selections
        changed = set(selections.take_changes())
        if changed or self._common is None:
            known, self._common = self._common or set(), selections.common()
            if known != self._common:
                for selection in (known - self._common) & self._lines.keys():
                    self._drop(selection)
                for selection in self._common - known:
                    self._add(selection)
                    changed.add(selection)
        if self._lines:
            self._follow_nodes()
            for selection in changed:
                if (line := self._lines.get(selection)) is not None:
                    self._measure(line, selections.requests[selection])

    def _follow_nodes(self) -> None:
        nodes = self._nodes
        if self._clock == nodes.clock:
            return
        rows, self._clock = (nodes.changed > self._clock).nonzero()[0], nodes.clock
        old, new = self._free[:, rows], self._free_on(rows)
        members, size = self._members[:, rows], self._size[:, :, None]
        self._room += (members & (new >= size).all(1)) @ new.T - (members & (old >= size).all(1)) @ old.T
        self._total_free += (new - old).sum(1)
        self._free[:, rows] = new

    def _add(self, selection: Selection) -> None:
        nodes, (shape, asked) = self._nodes, selection
        members = confined(nodes, shape)
        if not (nodes.open & ~members).any():
            return
        members = members & Taints().passes(nodes, shape, EVERY_ROW)
        for name in asked:
            members &= nodes.resource(name).limit > 0
        if len(self._lines) == len(self._members):
            self._double()
        line = self._lines[selection] = min({*range(len(self._members))} - {*self._lines.values()})
        self._members[line] = members

    def _double(self) -> None:
        self._members, self._pressures = _doubled(self._members), _doubled(self._pressures)
        self._size, self._room = _doubled(self._size), _doubled(self._room)
        self._placed, self._waiting = _doubled(self._placed), _doubled(self._waiting)

    def _drop(self, selection: Selection) -> None:
        line = self._lines.pop(selection)
        self._set_pressure(line, 0)
        self._highest = self._sums.max(initial=0)
        for lines in (self._members, self._size, self._room, self._placed, self._waiting):
            lines[line] = 0

    def _measure(self, line: int, requests: Requests) -> None:
        """The typical size is the class of the median amount. Sizes that fit no node are ignored."""
        classes = Counter(requests.placed)
        classes.update(requests.waiting)
        size = [0] * len(self._names)
        for place, name in enumerate(self._names):
            own = sorted(key for key in classes if key[0] == name and key[1] <= self._largest[place])
            placed = self._placed[line, place] = sum(requests.placed.get(key, 0) for key in own)
            waiting = self._waiting[line, place] = sum(requests.waiting.get(key, 0) for key in own)
            left = placed + waiting
            for key in own:
                size[place] = key[1]
                if (left := left - 2 * classes[key]) <= 0:
                    break
        if size != self._size[line].tolist():
            self._size[line] = size
            usable = self._members[line] & (self._free >= self._size[line, :, None]).all(0)
            self._room[line] = self._free @ usable


def _doubled(lines: NDArray[T]) -> NDArray[T]:
    return np.concatenate([lines, np.zeros((len(lines) or 4, *lines.shape[1:]), lines.dtype)])
