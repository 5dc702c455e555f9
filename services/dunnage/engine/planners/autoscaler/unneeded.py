"""Since when each node of a pool has been empty, or with consolidation little used."""

from collections.abc import Mapping
from datetime import datetime, timedelta

import numpy as np

from dunnage.engine.planners.feasibility import drained
from dunnage.engine.planners.memory.news import TIMELESS, RowFollower
from dunnage.engine.planners.removable import in_pool
from dunnage.engine.rules.pool_size import has_settled, timers_of
from dunnage.engine.scoring.columns import Columns, Ints, Mask
from dunnage.engine.state import State

_NEEDED = np.iinfo(np.int64).max


def _ticks(moment: datetime) -> int:
    return (moment - TIMELESS) // timedelta.resolution


class Unneeded:
    def __init__(self, since: Mapping[str, datetime]) -> None:
        self.since = dict(since)
        self._rows = RowFollower()
        # The same by row.
        self._ticks: Ints = np.zeros(0, np.int64)

    def due(self, state: State, now: datetime) -> Mask:
        """The rows that have been unneeded for long enough."""
        nodes = state.columns
        self._follow_rows(nodes)
        use, empty = nodes.use(), nodes.population == 0
        unneeded, latest = np.zeros(len(nodes), np.bool_), np.full(len(nodes), -1)
        for pool in state.pools.values():
            timers, members = timers_of(state, pool), in_pool(nodes, pool.name)
            unneeded |= members & (empty | (use < timers.use_below) if state.policy.consolidate else empty)
            if has_settled(state, pool, now):
                latest[members] = _ticks(now - timers.unneeded_for)
        timed = self._ticks != _NEEDED
        for row in np.flatnonzero(timed & ~unneeded).tolist():
            del self.since[nodes.name(row)]
        self.since |= dict.fromkeys(map(nodes.name, np.flatnonzero(unneeded & ~timed).tolist()), now)
        self._ticks[unneeded & ~timed], self._ticks[~unneeded] = _ticks(now), _NEEDED
        return (self._ticks <= latest) & ~drained(nodes)

    def _follow_rows(self, nodes: Columns) -> None:
        replaced = self._rows.replaced(nodes)
        if replaced is None:
            self._ticks, names = np.full(len(nodes), _NEEDED), set(self.since)
        else:
            self._ticks[list(replaced)] = _NEEDED
            names = {one.name for row, old in replaced.items() for one in (old, nodes.nodes[row]) if one}
        for name in self.since.keys() & names:
            if name in nodes.row_of:
                self._ticks[nodes.row_of[name]] = _ticks(self.since[name])
            else:
                del self.since[name]
