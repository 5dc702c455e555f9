"""Reads from the state what an `events` fleet's platform still has to carry out.

So a platform that was away misses no order, and gets none that has been overtaken meanwhile.
"""

from collections.abc import Iterator

from dunnage.engine.rules.disruption_budget import due_to_start
from dunnage.engine.rules.pool_size import leaving, size_of
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import queue_key
from dunnage_schemas.base import as_reported
from dunnage_schemas.model import Workload
from dunnage_schemas.orders import Evict, Migrate, Order, Resize, Scale, Start


def standing_orders(state: State, *, with_pools: bool) -> Iterator[Order]:
    """Grants come last, since one that the platform cannot carry out stands for ever."""
    yield from _moves(state)
    yield from _resizes(state) if with_pools else ()
    for name in sorted(state.flagged.of("evicted")):
        victim = state.workloads[name]
        if (eviction := victim.eviction) and not eviction.begun:
            report, started = as_reported(victim, Workload), victim.state == "running"
            yield Evict(workload=report, reason=eviction.reason, started=started, revision=eviction.revision)
    placed = (state.workloads[name] for name in state.flagged.of("placed"))
    for workload in sorted((each for each in placed if not each.eviction), key=queue_key):
        yield Start(
            workload=as_reported(workload, Workload), revision=state.explanations[workload.name].revision
        )
    for name in sorted(state.flagged.of("granted") - state.flagged.of("placed")):
        yield Resize(workload=as_reported(state.workloads[name], Workload))


def _moves(state: State) -> Iterator[Migrate]:
    for move in (
        *map(state.moves.__getitem__, sorted(state.moves_by_state.of("running"))),
        *due_to_start(state),
    ):
        workload, room = state.workloads.get(move.workload), state.reservation("move", move.holder)
        if workload and not move.successor:
            yield Migrate(
                id=move.id,
                workload=as_reported(workload, Workload),
                source=move.source,
                to=move.to,
                devices=room.devices if room else {},
                method=move.method,
                started=move.state == "running",
            )


def _resizes(state: State) -> Iterator[Scale]:
    for name, pool in sorted(state.pools.items()):
        if (remove := tuple(leaving(state, name))) or pool.target is not None:
            target = size_of(state, pool) if pool.target is None else pool.target
            yield Scale(pool=name, target=target, remove=remove, revision=pool.sized)
