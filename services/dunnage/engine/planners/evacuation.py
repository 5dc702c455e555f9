"""Names dead nodes, says where their workloads would restart, and plans the restarts from fenced ones.

All of a pass's restarts come from one layout, and are proposed in its order. So each has its room reserved
before a less important one can take it, however long it then waits for its turn to start.
"""

from collections import Counter
from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.shape import Shape
from dunnage.engine.planners import Plan
from dunnage.engine.planners.dead_nodes import dead_nodes, describe
from dunnage.engine.planners.restarts import Restarts, plan_restarts
from dunnage.engine.rules import Refused, mobility
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.disruption_budget import over_restart_budget
from dunnage.engine.rules.judge import accept
from dunnage.engine.rules.move_failures import failed_restarts, restart_back_off
from dunnage.engine.scoring.explain import decide
from dunnage.engine.state import State
from dunnage_schemas.constraints import NAME_KEY, NodeRule, Requirement
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import DEAD_NODE, Explanation, WorkloadRecord

# So many workloads get a note of their own. Nodes that are not fenced are planned for until as many are.
_MOST_NOTED = 1000


def name_dead_nodes(state: State) -> Plan:
    dead = dead_nodes(state).items()
    return Plan(obstacles={("node", name): describe(state, name, workloads) for name, workloads in dead})


def plan_evacuation(state: State, now: datetime) -> Plan:
    plan, notes = name_dead_nodes(state), dict[str, str]()
    lost = _to_plan_for(state)
    held = [state.workloads[name] for names in lost.values() for name in names]
    waiting = [workload for workload in held if not mobility.why_busy(workload)]
    if waiting:
        restarts = _lay_out(state, list(lost), held)
        for name, reason in restarts.stranded.items():
            if workload := state.workloads.get(name):
                notes[name] = _stranded(state, workload, reason)
        with state.speculation():
            for name, to in restarts.destinations.items():
                if note := _propose(state, plan, state.workloads[name], to, now):
                    notes[name] = note
    for workload in held:
        if why := _why_out_of_reach(state, workload):
            notes[workload.name] = f"{workload.name} on {workload.node} cannot be restarted yet: {why}"
    plan.obstacles |= {("workload", name): notes[name] for name in list(notes)[:_MOST_NOTED]}
    return plan


def _to_plan_for(state: State) -> dict[str, list[str]]:
    chosen, count = {}, 0
    for name, workloads in dead_nodes(state).items():
        if state.nodes[name].fenced or count < _MOST_NOTED:
            chosen[name], count = workloads, count + len(workloads)
    return chosen


def _lay_out(state: State, lost: list[str], held: list[WorkloadRecord]) -> Restarts:
    """A workload avoids the nodes on which its restarts have failed most often, unless that strands it."""
    moved = (workload for workload in held if workload.name in state.moves_by_workload)
    avoiding = {each.name: rule for each in moved if not each.move and (rule := _elsewhere(state, each))}
    while True:
        with state.speculation():
            for workload in (each for node in lost for each in list(state.residents(node))):
                # The room of a move that is under way stays reserved.
                if mobility.why_busy(workload) or workload.ballast:
                    state.put("workloads", workload.name, None)
                elif rule := avoiding.get(workload.name):
                    rules = (*workload.node_affinity, rule)
                    state.put("workloads", workload.name, replace(workload, node_affinity=rules))
            restarts = plan_restarts(state, lost)
        if avoiding.keys().isdisjoint(restarts.stranded):
            return restarts
        avoiding = {name: rule for name, rule in avoiding.items() if name not in restarts.stranded}


def _elsewhere(state: State, workload: WorkloadRecord) -> NodeRule | None:
    if not (failures := Counter(move.to for move in failed_restarts(state, workload))):
        return None
    worst = sorted(node for node, count in failures.items() if count == max(failures.values()))
    return NodeRule(any_of=((Requirement(key=NAME_KEY, operator="NotIn", values=tuple(worst)),),))


def _stranded(state: State, workload: WorkloadRecord, reason: str) -> str:
    verb = "is" if state.nodes[workload.node or ""].fenced else "would be"
    return f"{workload.name} {verb} stranded on {workload.node}: {workload.no_restart or reason}"


def _why_out_of_reach(state: State, workload: WorkloadRecord) -> str | None:
    """A workload that is on its way to another node may run there already."""
    if (move := state.moves.get(workload.move or "")) is None:
        return "its platform is moving it" if workload.migrating else None
    if move.method == "restart" or move.state == "planned":
        return None
    return f"its move {move.id} to {move.to} has started, and only the platform can end it"


def _propose(state: State, plan: Plan, workload: WorkloadRecord, to: str, now: datetime) -> str | None:
    """Add a restart to the plan, or else return the workload's note."""
    assert workload.node is not None
    intended = f"{workload.name} would restart on {to}"
    if not state.nodes[workload.node].fenced:
        return intended
    if obstacle := over_restart_budget(state) or _why_not_now(state, workload, now):
        return f"{intended}, but {obstacle}"
    restart = PlanMove(
        workload=workload.name,
        source=workload.node,
        to=to,
        cause=DEAD_NODE,
        reason=f"it is down with the fenced node {workload.node}",
        explanation=_explained(state, workload, to),
    )
    try:
        accept(state, restart, now)
    except Refused as refusal:
        return f"{intended}, but {refusal}"
    plan.actions.append(restart)
    return None


def _why_not_now(state: State, workload: WorkloadRecord, now: datetime) -> str | None:
    last = next(reversed(mobility.history(state, workload.name)), None)
    if (
        last
        and last.finished_at
        and (last.method, last.detail) == ("restart", mobility.CANCELLED_BY_OPERATOR)
    ):
        is_recent = now - last.finished_at < state.policy.moves.cool_down
        return f"an operator cancelled its move {last.id}" if is_recent else None
    if (wait := restart_back_off(state, workload)) and now < wait.until:
        cause = wait.failures[-1].detail or "no reason was given"
        return (
            f"it waits until {wait.until:%H:%M:%S} UTC, since {len(wait.failures)} restarts failed: {cause}"
        )
    return None


def _explained(state: State, workload: WorkloadRecord, to: str) -> Explanation | None:
    def search(shape: Shape) -> Explanation:
        others = {"that the layout of all the restarts did not choose": ~state.columns.named([to])}
        return decide(state.pipeline, workload.name, shape, excluded=others)

    with mobility.without_fenced_peers(state, workload):
        found = admit(state, Applicant("move", workload, DEAD_NODE, urgent=True), search).explanation
    return found and replace(
        found, reason=f"it was restarted, since {workload.node} was fenced; {found.reason}"
    )
