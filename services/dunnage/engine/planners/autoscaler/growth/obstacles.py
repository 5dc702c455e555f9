"""Says why no pool can grow for a workload, a reservation, failover or headroom."""

from collections.abc import Collection, Sequence
from datetime import datetime

from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners import Obstacles
from dunnage.engine.planners.autoscaler.allowance import Allowance
from dunnage.engine.planners.autoscaler.growth.candidates import Candidate, probes, why_barred
from dunnage.engine.planners.autoscaler.growth.set_aside import subject_of
from dunnage.engine.planners.autoscaler.simulated_nodes import SimulatedNodes
from dunnage.engine.rules.misfits import differences
from dunnage.engine.rules.pool_size import templates_of
from dunnage.engine.state import State
from dunnage_schemas.reservations import Occupant, Reservation

_OUT_OF_REACH = "its provider would first start nodes in other domains, for which there is no use"
_LATER = "what it would share a new node with comes first"


def obstacles_of(
    state: State,
    simulator: SimulatedNodes,
    waiters: Sequence[Occupant],
    candidates: Sequence[Candidate],
    out_of_reach: Collection[Candidate],
    allowance: Allowance,
    now: datetime,
) -> Obstacles:
    shapes = [shape_of(waiter) for waiter in waiters]
    # For each pool and shape, why a new node would refuse it, or else why there can be no such node.
    refusals: dict[str, dict[Shape, str]] = {}
    limits: dict[str, dict[Shape, str]] = {}
    for candidate in candidates if waiters else ():
        pool = candidate.pool
        refused, limited = refusals.setdefault(pool.name, {}), limits.setdefault(pool.name, {})
        count, bound = allowance.of(pool)
        with probes(state, simulator, [candidate]) as (row,):
            for shape in dict.fromkeys(shapes):
                if refusal := _refusal(state, candidate, shape, state.columns.name(row)):
                    refused.setdefault(shape, refusal)
                else:
                    limited[shape] = (
                        bound if not count else _OUT_OF_REACH if candidate in out_of_reach else _LATER
                    )

    def cause(pool: str, waiter: Occupant, shape: Shape) -> str:
        if shape not in limits[pool]:
            return refusals[pool][shape]
        return why_barred(state, state.pools[pool], waiter, now) or limits[pool][shape]

    obstacles: Obstacles = {}
    for waiter, shape in zip(waiters, shapes, strict=True):
        causes = "; ".join(f"{pool}: {cause(pool, waiter, shape)}" for pool in refusals)
        if isinstance(waiter, Reservation) and waiter.purpose != "headroom":
            name = subject_of(waiter)
            about, what = (
                ("reservation", "reservation") if waiter.purpose == "slot" else ("workload", "restart of")
            )
            obstacles[about, name] = f"no pool can grow for the {what} {name} ({causes})"
        elif isinstance(waiter, Reservation):
            words = f"no pool can grow for headroom of {waiter.requests} ({causes})"
            obstacles["headroom", waiter.name.partition("/")[0]] = words
        else:
            obstacles["workload", waiter.name] = f"no pool can grow for it ({causes})"
    return obstacles


def _refusal(state: State, candidate: Candidate, shape: Shape, node: str) -> str | None:
    if (refusal := state.pipeline.refusal(shape, node)) is None:
        return None
    what = "its newest node, which has less than the template," if candidate.pool.delivered else "a new node"
    refusal, template = refusal.replace(node, what, 1), templates_of(candidate.pool)[candidate.domain]
    if found := differences(state, state.nodes[node], template, shape.charge):
        return refusal + found
    if daemons := sorted(state.accounts.of(node).daemons):
        with state.speculation():
            for daemon in daemons:
                state.put("workloads", daemon, None)
            if not state.pipeline.refusal(shape, node):
                return f"{refusal} (because of its daemons)"
    return refusal
