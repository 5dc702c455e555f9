"""How many moves may be under way at once: in the fleet, on a node, in a group and in a service."""

from collections import Counter

from dunnage.engine.model.amounts import planned_in
from dunnage.engine.rules.reservations import holder_of
from dunnage.engine.state import State
from dunnage_schemas.records import Move
from dunnage_schemas.reservations import Occupant


def over_budget(state: State, workload: Occupant, to: str | None = None) -> str | None:
    """Which part of the disruption budget one more move would exceed, if any."""
    budget, active = state.policy.moves, state.active_moves()
    if len(active) >= budget.per_fleet:
        return f"the fleet's budget of {budget.per_fleet} moves at once is used"
    for node in filter(None, (workload.node, to)):
        if sum(node in (move.source, move.to) for move in active) >= budget.per_node:
            return f"the budget of {budget.per_node} moves at once on {node} is used"
    if group := workload.group:
        groups = (holder_of(state, move).group for move in active)
        if sum(other is not None and other.name == group.name for other in groups) >= budget.per_group:
            return f"the budget of {budget.per_group} moves at once in the group {group.name} is used"
    return f"another replica of {workload.service} is moving" if service_is_moving(state, workload) else None


def over_restart_budget(state: State) -> str | None:
    """A restart disturbs nothing that still runs, so only other restarts hold it back."""
    most = state.policy.moves.restarts_per_fleet
    is_used = len(state.flagged.of("restarting")) >= most
    return f"the fleet's budget of {most} restarts at once is used" if is_used else None


def due_to_start(state: State) -> list[Move]:
    """The planned moves that may start now. The restarts on one node take turns, as they were planned."""
    restarts = map(state.moves.__getitem__, state.flagged.of("restarting"))
    starting, due = Counter(move.to for move in restarts if move.state == "running"), []
    for move in map(state.moves.__getitem__, sorted(state.moves_by_state.of("planned"), key=planned_in)):
        starting[move.to] += move.method == "restart"
        if move.method != "restart" or starting[move.to] <= state.policy.moves.restarts_per_node:
            due.append(move)
    return due


def service_is_moving(state: State, workload: Occupant) -> bool:
    """A service's replicas move one at a time, and a move that failed counts until it is undone."""
    if workload.service is None:
        return False
    moving = [holder_of(state, move) for move in state.active_moves()]
    detached = (state.workloads[name] for name in state.flagged.of("detached"))
    moving += [other for other in detached if not other.ending]
    return any(other.service == workload.service for other in moving)
