"""What the nodes have free for restarts, as arrays that every trial on one state starts from.

The arrays list the nodes from the fullest to the emptiest, so the first that fits is a tight fit. A node's
index in that order is its position.
"""

from collections.abc import Callable, Hashable

import numpy as np

from dunnage.engine.model.shape import Shape
from dunnage.engine.scoring.node_rows import EVERY_ROW, Ints, Mask, RowNumbers, Rows
from dunnage.engine.scoring.steps import Filter, filters, optional
from dunnage.engine.scoring.steps.catalog import CONSTRAINTS
from dunnage.engine.scoring.steps.own import OwnPipeline
from dunnage.engine.state import State

_MAX_CACHED = 2048
# These judge a node by its own record, whatever runs on it or elsewhere.
_ABOUT_THE_NODE: tuple[type[Filter], ...] = (
    filters.Blocked,
    filters.Readiness,
    filters.Selectors,
    filters.NodeAffinity,
    filters.Traits,
    filters.Taints,
    filters.MaxRequest,
    *optional.BUILT_IN,
)


class Survey:
    """It holds until the state changes other than in a speculation."""

    def __init__(self, state: State, tick: Callable[[], None] = lambda: None) -> None:
        """Trials call `tick` for each step, and it may raise to stop them."""
        self.state, self.nodes, self.tick = state, state.columns, tick
        nodes = self.nodes
        rows = np.flatnonzero(nodes.present)
        # The most of each resource that any node offers.
        self.largest = {name: max(int(each.limit.max()), 1) for name, each in nodes.resources.items()}
        slack, devices = np.zeros(len(rows)), np.zeros(len(rows), np.bool_)
        for name in sorted(nodes.resources):
            left = self.free_now(name, rows).clip(0)
            slack += left / self.largest[name]
            if name in nodes.device_resources:
                devices |= left > 0
        # The row at each position, and the position of each row.
        self.rows: RowNumbers = rows[np.lexsort((nodes.name_order(rows), slack, devices))]
        self.position_of: RowNumbers = np.zeros(len(nodes), np.intp)
        self.position_of[self.rows] = np.arange(len(rows))
        self.free = {name: self.free_now(name, self.rows) for name in nodes.resources}
        self._has_optional = len(state.pipeline.filters) > len(CONSTRAINTS)
        kinds = _ABOUT_THE_NODE + (() if state.pipeline.has_plugins else (OwnPipeline,))
        self._fixed = [step for step in state.pipeline.filters if isinstance(step, kinds)]
        self._allowed: dict[Hashable, Mask] = {}

    def free_now(self, resource: str, rows: Rows) -> Ints:
        """Failover room counts as free, since it is kept for restarts."""
        column = self.nodes.resource(resource)
        return column.limit[rows] - column.reserved[rows] + column.standby[rows]

    def positions(self, rows: Mask) -> Mask:
        return rows.take(self.rows)

    def allowed(self, shape: Shape) -> Mask:
        """The positions that pass the filters on which other workloads have no bearing."""
        key = (
            (shape.selector, shape.node_affinity, shape.traits, shape.forbidden_traits, shape.tolerations),
            (shape.tolerates_cordon, shape.tolerates_unready, shape.blocked),
            self._has_optional and (shape.tags, shape.pipeline, shape.source),
            bool(self.nodes.capped_resources) and shape.charge,
        )
        if (allowed := self._allowed.get(key)) is None:
            if len(self._allowed) >= _MAX_CACHED:
                self._allowed.clear()
            passed = filters.every(step.passes(self.nodes, shape, EVERY_ROW) for step in self._fixed)
            assert passed is not None
            allowed = self._allowed[key] = self.positions(passed)
        return allowed
