"""Which nodes may be given up to save cost, as far as the nodes themselves and their pools are concerned."""

from collections.abc import Iterator
from datetime import datetime, timedelta

import numpy as np

from dunnage.engine.rules.maintenance import is_under_way
from dunnage.engine.rules.pool_size import coming, has_settled, timers_of
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask, Scores
from dunnage.engine.state import State
from dunnage_schemas.records import NodeRecord, PoolRecord, Replacement

_KEEP = "it is marked to be kept"
_FAULT = "it or one of its workloads could not be read"
# The autoscaler ends a replacement by using or removing the new node. This ends one that it does not get to.
_LONGEST_REPLACEMENT = timedelta(hours=2)


def in_pool(nodes: Columns, pool: str) -> Mask:
    return nodes.where(("pool", pool), lambda node: node.pool == pool, EVERY_ROW)


def cost_of(state: State, node: NodeRecord) -> float | None:
    pool = state.pools.get(node.pool or "")
    return pool.cost if pool else None


def costs(state: State) -> Scores:
    """The cost of each row's pool, which is zero if it has none."""
    cost = np.zeros(len(state.columns))
    for pool in state.pools.values():
        if pool.cost:
            cost[in_pool(state.columns, pool.name)] = pool.cost
    return cost


def little_used(state: State) -> Mask:
    """The pools' nodes whose use is under `useBelow`."""
    least = np.zeros(len(state.columns))
    for pool in state.pools.values():
        least[in_pool(state.columns, pool.name)] = timers_of(state, pool).use_below
    return state.columns.use() < least


def kept(state: State, now: datetime, *, occupied: bool, any_use: bool = False) -> Iterator[tuple[str, Mask]]:
    """The nodes that have to stay, under words that can follow "because".

    One that is occupied is not emptied just after its pool has grown, and without `any_use` only if it is
    little used.
    """
    nodes = state.columns
    yield _KEEP, nodes.where("kept", lambda node: node.keep, EVERY_ROW)
    yield _FAULT, nodes.where("faulty", lambda node: bool(node.fault), EVERY_ROW)
    if is_under_way(state):
        yield "it is part of a rolling maintenance", nodes.named(state.turns)
    well_used = ~little_used(state) if occupied and not any_use else None
    for name, pool in state.pools.items():
        members = in_pool(nodes, name)
        if reason := _why_no_slack(state, pool, occupied):
            yield reason, members
        elif occupied and not has_settled(state, pool, now):
            yield f"its pool {name} is growing, or has just grown", members
        elif well_used is not None:
            least = timers_of(state, pool).use_below
            yield f"at least {least:.0%} of it is used, which is its pool's useBelow", members & well_used


def why_kept(node: NodeRecord) -> str | None:
    """The reason that the platform gives for a node's `keep`, if it gives one."""
    return node.kept_because if node.keep else None


def dispensable(state: State, now: datetime, *, occupied: bool, any_use: bool = False) -> Mask:
    """The open nodes that are not `kept`."""
    rows = state.columns.present & ~state.columns.drained()
    for _, staying in kept(state, now, occupied=occupied, any_use=any_use):
        rows = rows & ~staying
    return rows


def once_replaced(state: State) -> list[NodeRecord]:
    """The open nodes for which a cheaper one has been asked for at some time."""
    nodes = state.columns
    rows = nodes.where("replaced", lambda node: bool(node.replacement and not node.drain), EVERY_ROW)
    return [state.nodes[name] for name in nodes.names(rows)]


def being_replaced(state: State, now: datetime) -> list[NodeRecord]:
    """The open nodes whose cheaper node is on its way, or has come and is waiting for their workloads."""
    nodes = once_replaced(state) if state.policy.consolidate else []
    return [node for node in nodes if _is_being_replaced(state, node, now)]


def _is_being_replaced(state: State, node: NodeRecord, now: datetime) -> bool:
    assert node.replacement is not None
    wish = node.replacement
    if wish.pool not in state.pools or node.keep or node.fault or state.accounts.of(node.name).empty:
        return False
    if wish.node is None:
        return is_timely(state, wish, now) and coming(state, state.pools[wish.pool], now) > 0
    if wish.node not in state.nodes or state.nodes[wish.node].drain:
        return False
    unused = state.accounts.of(wish.node).empty and now - wish.at <= _LONGEST_REPLACEMENT
    return unused or is_timely(state, wish, now)


def is_timely(state: State, wish: Replacement, now: datetime) -> bool:
    """A cheaper node has its pool's `provisionTimeout` to come, and as long again for the moves to begin."""
    new = state.nodes.get(wish.node or "")
    since = (new and new.usable_at) or wish.at
    return now - since <= timers_of(state, state.pools[wish.pool]).provision_timeout


def why_stay(state: State, node: NodeRecord, now: datetime) -> str | None:
    """Why one of the `dispensable` nodes cannot go after all, as the plan so far leaves its pool."""
    if state.status.paused:
        return "the fleet is paused"
    if state.braked:
        return "removals are held"
    if node.spared_at and now - node.spared_at < state.policy.moves.cool_down:
        return "an operator has just undrained it, or its removal has just failed"
    if (pool := state.pools.get(node.pool or "")) is None:
        return None
    if node.joining_since:
        return "it is still joining"
    return _why_no_slack(state, pool, occupied=not state.accounts.of(node.name).empty)


def _why_no_slack(state: State, pool: PoolRecord, occupied: bool) -> str | None:
    if pool.fault:
        return f"its pool {pool.name} cannot be resized for now"
    if pool.min and not spare_nodes(state, pool, occupied=occupied):
        return f"its pool {pool.name} would fall below its min"
    return None


def spare_nodes(state: State, pool: PoolRecord, *, occupied: bool) -> int:
    """How many more of its nodes a pool can lose."""
    nodes = state.columns
    staying = in_pool(nodes, pool.name) & ~nodes.drained()
    # Emptying another node gains nothing if the pool's minimum would keep it beside those that are empty.
    count = np.count_nonzero(staying & (nodes.population > 0) if occupied else staying)
    return max(int(count) - pool.min, 0)
