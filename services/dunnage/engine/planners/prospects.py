"""Which nodes might be emptied: a count of the room elsewhere, which spares most hopeless rehearsals.

It errs only toward hope, so it changes no plan.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from dunnage.engine.amounts import charge
from dunnage.engine.columns import Ints, Mask
from dunnage.engine.shape import Shape, shape_of
from dunnage.engine.state import State
from dunnage.engine.steps.filters import NodeAffinity, Selectors, Taints, Traits
from dunnage_schemas.quantities import Resources

# More workloads than any node holds.
_PLENTY = 2**20
_BY_NODE_RECORD = (Selectors(), NodeAffinity(), Traits(), Taints())


class Room:
    """The room on the `takers`. It holds until the state changes."""

    def __init__(self, state: State, takers: Mask) -> None:
        self._state, self._nodes, self._takers = state, state.columns, takers
        self._free = {name: one.limit - one.reserved for name, one in self._nodes.resources.items()}
        # The rows that have room for a charge.
        self._rows: dict[Resources, Ints] = {}
        # How many workloads of a shape each row could take, and their sum.
        self._slots: dict[Shape, tuple[Ints, int]] = {}

    def has_some_for(self, node: str) -> bool:
        """The quicker test: a node's workloads can all move, and each has room somewhere."""
        account, workloads = self._state.accounts.of(node), self._state.workloads
        if account.incoming or account.migrating:
            return False
        for name in account.residents:
            workload = workloads[name]
            if not workload.migratable or not len(self._rows_for(charge(workload))):
                return False
        return True

    def has_enough_for(self, node: str) -> bool:
        """Whether the other nodes have as many slots for each shape as this one needs."""
        if not self.has_some_for(node):
            return False
        state, row = self._state, self._nodes.row_of[node]
        shapes = Counter(shape_of(state.workloads[name]) for name in state.accounts.of(node).residents)
        taken = []
        for shape, count in shapes.items():
            slots, total = self._slots_for(shape)
            if total - slots[row] < count:
                return False
            taken.append(slots)
        if len(shapes) < 2:
            return True
        # Unlike shapes may count on the same room. No row takes more of them than of their smallest part.
        together = np.minimum(sum(taken), self._slots_for(_smallest(shapes))[0])
        together[row] = 0
        rows = together.nonzero()[0]
        needed: Counter[str] = Counter()
        for shape, count in shapes.items():
            needed.update({name: amount * count for name, amount in shape.charge.items() if amount})
        return bool(together[rows].sum() >= shapes.total()) and all(
            sum(self._free[name][rows].tolist()) >= amount for name, amount in needed.items()
        )

    def _rows_for(self, charged: Resources) -> Ints:
        rows = self._rows.get(charged)
        if rows is None:
            fits = self._takers.copy()
            for name, amount in charged.items():
                if amount:
                    fits &= self._free.get(name, 0) >= amount
            rows = self._rows[charged] = fits.nonzero()[0]
        return rows

    def _slots_for(self, shape: Shape) -> tuple[Ints, int]:
        if known := self._slots.get(shape):
            return known
        nodes, rows, group = self._nodes, self._rows_for(shape.charge), shape.group
        each = np.full(len(rows), _PLENTY)
        for name, amount in shape.charge.items():
            if amount:
                each = np.minimum(each, self._free[name][rows] // amount)
        for step in _BY_NODE_RECORD:
            if (passed := step.passes(nodes, shape, rows)) is not None:
                each *= passed
        if group and group.policy == "anti-affinity":
            members = nodes.of_group(group.name, lambda account: account.member_count(group.name), rows)
            each = np.minimum(each, np.maximum(group.max_per_node - members, 0))
        slots = np.zeros(len(nodes), np.int64)
        slots[rows] = each
        return self._slots.setdefault(shape, (slots, int(each.sum())))


def _smallest(shapes: Iterable[Shape]) -> Shape:
    first, *others = (dict(shape.charge.items()) for shape in shapes)
    least = {name: min(amount, *[other.get(name, 0) for other in others]) for name, amount in first.items()}
    return Shape(Resources(least))
