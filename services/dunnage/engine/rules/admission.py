"""The one step through which a workload gets room: first the checks that concern no node, then the filters.

The ledger's placements, grants, holds and moves pass through `admit`, and so do the planners' trials. So a
check that is added to `CHECKS` binds them all, and no planner counts on room that the ledger would refuse.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from dunnage.engine.model.amounts import charge, limits
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.rules import Refused, gangs, quotas
from dunnage.engine.rules.disruption_budget import over_budget, over_restart_budget
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.state import State
from dunnage_schemas.records import DEAD_NODE, Explanation, NodeRecord, WorkloadRecord
from dunnage_schemas.reservations import Occupant

# Looks for a node among those that pass the pipeline's filters. It returns the node, or None, or a decision
# that explains either.
Search = Callable[[Shape], Explanation | str | None]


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


class Admission(NamedTuple):
    node: str | None
    # Why there is no node. A search that explains nothing leaves it empty.
    refusal: str = ""
    explanation: Explanation | None = None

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
    with without_workload(state, workload.name):
        if isinstance(where, str):
            pipeline = state.pipeline_named(workload.pipeline if applicant.purpose == "hold" else None)
            refusal = pipeline.refusal(shape, where)
            return Admission(None, refusal) if refusal else Admission(where)
        found = where(shape)
    if isinstance(found, Explanation):
        return Admission(found.winner.node if found.winner else None, found.reason, found)
    return Admission(found)


def room_to_grow(state: State, workload: WorkloadRecord, node: NodeRecord, resource: str) -> int:
    """Ballast uses nothing, so others may grow into its room. What runs on a node with a fault is unknown."""
    account = state.accounts.of(node.name)
    ballast = 0 if workload.ballast else account.ballast.get(resource, 0)
    unreserved = limits(node).get(resource, 0) - account.reserved.get(resource, 0) + ballast
    return 0 if node.fault else max(0, unreserved)


def _why_cannot_grow(state: State, grown: Occupant, node: NodeRecord) -> str | None:
    """A workload that stays where it is needs only room, whatever the other filters now say of its node."""
    stored = state.workloads[grown.name]
    before = charge(stored)
    for name, amount in charge(grown).items():
        if amount - before[name] > room_to_grow(state, stored, node, name):
            return f"{node.name} is short of {name}"
    return None
