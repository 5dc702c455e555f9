"""Tracks how long each node of a pool has been empty or, with consolidation, little used."""

from datetime import datetime

from dunnage.engine.planners.removable import in_pool
from dunnage.engine.rules.pool_size import has_settled, timers_of
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.state import State


def unneeded_for_long(state: State, since: dict[str, datetime], now: datetime) -> Mask:
    """The open nodes that have been unneeded for their pool's `unneededFor`. It brings `since` up to date."""
    nodes, earlier, due = state.columns, since.copy(), list[str]()
    since.clear()
    use, empty = nodes.use(), nodes.population == 0
    for pool in state.pools.values():
        timers = timers_of(state, pool)
        unneeded = empty | (use < timers.use_below) if state.policy.consolidate else empty
        names = nodes.names(in_pool(nodes, pool.name) & unneeded)
        since.update({name: earlier.get(name, now) for name in names})
        if has_settled(state, pool, now):
            due += [name for name in names if now - since[name] >= timers.unneeded_for]
    return nodes.named(due) & ~nodes.drained()
