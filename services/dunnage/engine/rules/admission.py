"""The one step through which a workload gets room: first the checks that concern no node, then the filters.

The ledger's placements, grants, holds and moves pass through `admit`, and so do the planners' trials. So a
check that is added to `CHECKS` binds them all, and no planner counts on room that the ledger would refuse.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from dunnage.engine.model.amounts import charge, limits
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.rules import Refused, cover, gangs, quotas
from dunnage.engine.rules.disruption_budget import over_budget, over_restart_budget
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.state import State
from dunnage_schemas.records import DEAD_NODE, Explanation, NodeRecord, Standby, WorkloadRecord
from dunnage_schemas.reservations import Occupant

# Looks for a node among those that pass the pipeline's filters. It returns the node, or None, or a decision
# that explains either.
Search = Callable[[Shape], Explanation | str | None]
# A protected workload tries so many failure domains for one from which it could restart.
_MOST_UNCOVERED = 8


class Applicant(NamedTuple):
    # For `freed` room, what is already leaving no longer counts against a quota.
    purpose: Literal["placement", "grant", "hold", "move", "freed"]
    # The workload as it would be. For a grant it has its new size.
    workload: Occupant
    # The cause of a move that is to begin now. A move that has begun, or is only considered, has none.
    cause: str | None = None
    # The node that another scheduler is moving the workload from.
    source: str | None = None
    # The caller sees to it that enough of the workload's gang get room with it.
    together: bool = False
    # It may use failover room, and needs no cover of its own. So may one whose move is planned already.
    urgent: bool = False


class Admission(NamedTuple):
    node: str | None
    # Why there is no node. A search that explains nothing leaves it empty.
    refusal: str = ""
    explanation: Explanation | None = None
    # Where it would restart, if it had to have that.
    standby: tuple[Standby, ...] | None = None

    def require(self) -> None:
        if self.node is None:
            raise Refused(self.refusal)


def _disruption_budget(state: State, applicant: Applicant, node: str | None) -> str | None:
    """An operator's own move uses the budget, but is not held back by it."""
    if applicant.cause == DEAD_NODE:
        return over_restart_budget(state)
    return None if applicant.cause in (None, "operator") else over_budget(state, applicant.workload, node)


def _quota(state: State, applicant: Applicant, _node: str | None) -> str | None:
    """A move adds nothing to what a project has. A hold is judged before its workload is taken away."""
    if not state.quotas or applicant.purpose in ("move", "hold"):
        return None
    return quotas.why_over(state, [applicant.workload], staying=applicant.purpose == "freed")


def _gang(state: State, applicant: Applicant, _node: str | None) -> str | None:
    alone = applicant.workload.gang and applicant.purpose == "placement" and not applicant.together
    return gangs.why_not_alone(state, applicant.workload) if alone else None


# Each says why an applicant is refused, if it is. It is told the node when that is already chosen.
CHECKS: list[Callable[[State, Applicant, str | None], str | None]] = [_disruption_budget, _quota, _gang]


def why_refused_anywhere(state: State, applicant: Applicant, node: str | None = None) -> str | None:
    """The first half of `admit`, for a planner that wants to spare itself a search."""
    for check in CHECKS:
        if refusal := check(state, applicant, node):
            return refusal
    return None


def admit(state: State, applicant: Applicant, where: str | Search) -> Admission:
    """Judge an applicant on one node, or search for a node. The state is left as it was."""
    workload = applicant.workload
    if refusal := why_refused_anywhere(state, applicant, where if isinstance(where, str) else None):
        return Admission(None, refusal)
    if applicant.purpose == "grant":
        assert isinstance(where, str)
        refusal = _why_cannot_grow(state, workload, state.nodes[where])
        return Admission(None, refusal) if refusal else Admission(where)
    shape = shape_of(workload)._replace(source=applicant.source) if applicant.source else shape_of(workload)
    keys: list[str] = []
    if state.policy.failover:
        stored = state.workloads.get(workload.name)
        shape = shape._replace(urgent=applicant.urgent or bool(stored and stored.move))
        keys = [] if shape.urgent else _keys_to_cover(state, workload)
    hints = cover.standbys_of(state, workload.name) if keys else []
    with without_workload(state, workload.name):
        while (admission := _filtered(state, applicant, shape, where)).node and keys:
            standby = cover.find(state, workload, admission.node, hints)
            covered, node = {each.key for each in standby}, state.nodes[admission.node]
            if not (missing := [cover.domain_of(node, key) for key in keys if key not in covered]):
                return admission._replace(standby=standby)
            if missing[0] in shape.uncovered or len(shape.uncovered) >= _MOST_UNCOVERED:
                return Admission(None, "it is protected, and would have no room to restart after a failure")
            shape = shape._replace(uncovered=(*shape.uncovered, *missing))
    return admission


def _keys_to_cover(state: State, workload: Occupant) -> list[str]:
    """A workload that runs needs no more cover than it has."""
    keys, stored = cover.keys_for(state, workload), state.workloads.get(workload.name)
    if keys and stored and stored.state == "running":
        return [key for key in keys if any(standby.key == key for standby in stored.standby)]
    return keys


def _filtered(state: State, applicant: Applicant, shape: Shape, where: str | Search) -> Admission:
    if isinstance(where, str):
        pipeline = state.pipeline_named(applicant.workload.pipeline if applicant.purpose == "hold" else None)
        refusal = pipeline.refusal(shape, where)
        return Admission(None, refusal) if refusal else Admission(where)
    if isinstance(found := where(shape), Explanation):
        return Admission(found.winner.node if found.winner else None, found.reason, found)
    return Admission(found)


def room_to_grow(state: State, workload: WorkloadRecord, node: NodeRecord, resource: str) -> int:
    """Ballast uses nothing, so others may grow into its room. What runs on a node with a fault is unknown."""
    account = state.accounts.of(node.name)
    ballast = 0 if workload.ballast else account.ballast.get(resource, 0)
    in_slots = state.accounts.slots.unused.get(workload.slot or "", {}).get(node.name, {}).get(resource, 0)
    unreserved = limits(node).get(resource, 0) - account.reserved.get(resource, 0) + ballast + in_slots
    return 0 if node.fault else max(0, unreserved)


def _why_cannot_grow(state: State, grown: Occupant, node: NodeRecord) -> str | None:
    """A workload that stays where it is needs only room, whatever the other filters now say of its node."""
    stored = state.workloads[grown.name]
    before = charge(stored)
    for name, amount in charge(grown).items():
        if amount - before[name] > room_to_grow(state, stored, node, name):
            return f"{node.name} is short of {name}"
    return None
