"""Rolling maintenance: nodes are emptied in waves, handed to the operator, and taken back.

The planner remembers nothing, and chooses each wave on the fleet as it then is. The moves themselves are
those of any drain. This package may import `descheduler`, the modules of `planners`, and every lower layer.
"""

from collections.abc import Iterator
from datetime import datetime

from dunnage.engine.planners import Obstacles, Plan
from dunnage.engine.planners.maintenance.emptying import why_not_emptied
from dunnage.engine.planners.maintenance.waves import Wave, begin_wave
from dunnage.engine.planners.mover import oldest_first
from dunnage.engine.rules import Invalid
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.rules.maintenance import IN_WAVE, at_stage, waiting_for
from dunnage.engine.state import State
from dunnage_schemas.facts import RequestRefused
from dunnage_schemas.inbound import MaintenanceEnd, MaintenanceReport, MaintenanceRequest
from dunnage_schemas.proposals import AdvanceTurn


def plan_maintenance(state: State, now: datetime, drains: Plan) -> Plan:
    """The nodes' next stages, given what `plan_drains` has found. They are carried out in any mode."""
    plan = Plan()
    if state.status.maintenance is None:
        return plan
    with state.speculation():
        _take_back(state, plan, now)
        if not state.status.paused:
            for action in list(_ends_of_emptying(state, now, drains)):
                plan.attempt(state, action, now)
        waits = waiting_for(state)
        plan.obstacles = {
            ("node", name): f"the maintenance waits for {name}: {waits[name]}" for name in waits
        }
        for name in at_stage(state, "stuck", *IN_WAVE):
            plan.obstacles |= _trouble_of(state, name)
        if at_stage(state, "due") and not (waits or state.status.paused or at_stage(state, *IN_WAVE)):
            begin_wave(state, plan, now)
    return plan


def simulate_maintenance(
    state: State, request: MaintenanceRequest, now: datetime
) -> tuple[list[Wave], list[str]]:
    """Run a whole maintenance on a state, with an operator who gives each node back at once.

    Returns the waves and the notes. Raises `Invalid` if the ledger would refuse the request.
    """
    ledger, waves, notes = Ledger(now), list[Wave](), Obstacles()
    for fact in ledger.judge(state, now, [request]).facts:
        if isinstance(fact, RequestRefused):
            raise Invalid(f"cannot maintain {request.selection}: {fact.reason}")
    while (wave := begin_wave(state, Plan(), now)).nodes:
        waves.append(wave)
        for name in wave.nodes:
            notes |= _trouble_of(state, name)
        ledger.judge(state, now, [MaintenanceReport(node=name, outcome="done") for name in wave.nodes])
        _take_back(state, Plan(), now)
    for name in at_stage(state, "stuck"):
        notes |= _trouble_of(state, name)
    ledger.judge(state, now, [MaintenanceEnd()])
    return waves, list(notes.values())


def _take_back(state: State, plan: Plan, now: datetime) -> None:
    """Mark as done the nodes that have been given back and are ready."""
    for name in at_stage(state, "returning"):
        plan.attempt(state, AdvanceTurn(node=name, was="returning", stage="done"), now)


def _trouble_of(state: State, name: str) -> Obstacles:
    """The note on a node that is stuck, or whose turn has a price."""
    turn = state.turns[name]
    words = "cannot be emptied:" if turn.stage == "stuck" else "has a wave to itself, since"
    return {("node", name): f"{name} {words} {turn.reason}"} if turn.reason else {}


def _ends_of_emptying(state: State, now: datetime, drains: Plan) -> Iterator[AdvanceTurn]:
    """Hand over the nodes that are empty. One that has stalled goes back in line, and holds up no other."""
    for name in at_stage(state, "emptying"):
        if name not in state.nodes:
            yield AdvanceTurn(node=name, was="emptying", stage="due")
        elif state.accounts.of(name).empty:
            yield AdvanceTurn(node=name, was="emptying", stage="out", reason=state.turns[name].reason)
        elif _has_stalled(state, name, drains) and (obstacle := why_not_emptied(state, name, now)):
            yield AdvanceTurn(node=name, was="emptying", stage="due", reason=obstacle)


def _has_stalled(state: State, name: str, drains: Plan) -> bool:
    if any(move.source == name for move in state.active_moves()):
        return False
    staying = oldest_first(state, name)
    return bool(staying) and all(("workload", each.name) in drains.obstacles for each in staying)
