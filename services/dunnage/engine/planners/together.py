"""Finds one destination for workloads that a hard affinity keeps together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from dunnage.engine.model.amounts import least_charge
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.feasibility import free
from dunnage.engine.rules import Refused, mobility
from dunnage.engine.rules.companions import beside, company_of, needed_first, needs_one_of
from dunnage.engine.rules.group_moves import leading_move, reserve_for_companions
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.state import State
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import WorkloadRecord

# A node may suit each member and still not suit them all, as when they compete for a device.
_NODES_TO_TRY = 16
# It is not worth moving a whole group out of another workload's way.
_ONLY_ALONE = "make-room"


class Wish(NamedTuple):
    """What `Mover.proposal` is told besides the workload."""

    cause: str
    reason: str
    excluded: Mapping[str, Mask]
    preferred: Mapping[str, Mask] = {}
    counting: bool = True


class SingleMover(Protocol):
    """The part of `Mover` that judges one workload by itself."""

    state: State

    def why_not_now(self, workload: WorkloadRecord, cause: str) -> str | None: ...

    def destinations(self, workload: WorkloadRecord, cause: str, excluded: Mapping[str, Mask]) -> Mask: ...

    def undesirable_for_all(self, members: Sequence[WorkloadRecord], cause: str) -> Mapping[str, Mask]: ...

    def proposal_alone(self, workload: WorkloadRecord, wish: Wish) -> PlanMove | str: ...


def with_company(mover: SingleMover, workload: WorkloadRecord, wish: Wish) -> PlanMove | str:
    """The move that takes a workload off its node with as few others as it can. Another may go first."""
    state = mover.state
    if leading_move(state, workload.name):
        return "its affinity group is being brought together"
    company = company_of(state, workload)
    if wish.cause == _ONLY_ALONE and company[1:]:
        return "its affinity group would have to move too"
    found = lead(mover, company, wish) if company[1:] else mover.proposal_alone(workload, wish)
    is_stuck = isinstance(found, str) and wish.cause != _ONLY_ALONE
    may_need_peers = is_stuck and any(member.peer_affinity for member in company)
    if may_need_peers and len(larger := company_of(state, workload, with_peers=True)) > len(company):
        return lead(mover, larger, wish)
    return found


def lead(
    mover: SingleMover, members: Sequence[WorkloadRecord], wish: Wish, to: str | None = None
) -> PlanMove | str:
    """The first of the moves that bring all members to a node: `to`, or else one that has none of them.

    A member whose moves have failed goes first, so that nothing else has moved if it fails again.
    """
    state = mover.state
    leaving = (member for member in members if member.node != to)
    movers = needed_first(state, sorted(leaving, key=lambda member: -len(_refusers(state, [member]))))
    leader, *followers = movers
    for member in movers:
        if obstacle := mover.why_not_now(member, wish.cause):
            return f"it stays with its affinity group, of which {member.name} cannot move: {obstacle}"
    if leader.foreign and leader.lineage and needs_one_of(state, leader, followers) and to is None:
        return "its scheduler would start no member of its affinity group away from the others"
    if isinstance(narrowed := _for_all(mover, members, movers, wish, to), str):
        return narrowed
    wish = narrowed
    if leader is not members[0] and wish.cause != mobility.AFFINITY:
        wish = wish._replace(reason=f"a member of its affinity group has to move: {wish.reason}")
    companions = tuple(member.name for member in members if member is not leader)
    stand_in, tried, obstacle = beside(state, leader, movers), list[str](), None
    while len(tried) < _NODES_TO_TRY:
        excluded = {**wish.excluded, "that do not suit its group as a whole": state.columns.named(tried)}
        with _without(state, followers):
            found = mover.proposal_alone(stand_in, wish._replace(excluded=excluded))
        if isinstance(found, str):
            return obstacle or found
        found = replace(found, companions=companions)
        if (obstacle := _why_refused(state, found)) is None:
            return found
        tried.append(found.to)
    assert obstacle is not None
    return obstacle


def destinations_of(mover: SingleMover, company: Sequence[WorkloadRecord], cause: str) -> Mask:
    """The rows that `lead` chooses among for a move that is not urgent."""
    state, (first, *others) = mover.state, company
    if not others:
        return mover.destinations(first, cause, {})
    if isinstance(wish := _for_all(mover, company, company, Wish(cause, "", {}), None), str):
        return state.columns.named([])
    with _without(state, others):
        return mover.destinations(beside(state, first, company), cause, wish.excluded)


def _for_all(
    mover: SingleMover,
    members: Sequence[WorkloadRecord],
    movers: Sequence[WorkloadRecord],
    wish: Wish,
    to: str | None,
) -> Wish | str:
    """The leader's wish, narrowed to the nodes that suit its followers and have room for them all."""
    state, urgent = mover.state, wish.cause in mobility.URGENT
    own = state.columns.named([to] if to else (member.node for member in members))
    suited = state.columns.present
    with _without(state, movers):
        for member in movers[1:]:
            stand_in = beside(state, member, movers)
            rows = state.pipeline.fitting(shape_of(stand_in))
            if not urgent:
                rows = rows & mover.destinations(stand_in, wish.cause, {})
            if not (rows & (own if to else ~own)).any():
                return f"it stays with its affinity group, of which {member.name} has no destination"
            suited = suited & rows
    roomy, charges = state.columns.present, [least_charge(member) for member in movers]
    with state.speculation():
        for room in filter(None, (state.reservation("companion", member.name) for member in movers)):
            state.put("reservations", room.key, None)
        for name in {name for charge in charges for name in charge}:
            roomy = roomy & (free(state.columns, name) >= sum(charge.get(name, 0) for charge in charges))
        undesirable = mover.undesirable_for_all(movers, wish.cause)
    excluded = {
        **wish.excluded,
        "away from its affinity group" if to else "that its affinity group is leaving": ~own if to else own,
        "that another member of its affinity group cannot go to": ~suited,
        "without room for its whole affinity group": ~roomy,
    }
    preferred = {"that have refused a member of its group": ~state.columns.named(_refusers(state, movers))}
    if urgent:
        preferred |= {words: ~rows for words, rows in undesirable.items()}
    else:
        excluded |= undesirable
    return wish._replace(excluded=excluded, preferred={**preferred, **wish.preferred})


def _refusers(state: State, members: Iterable[WorkloadRecord]) -> list[str]:
    """The destination of each of the members' failed moves."""
    past = (move for member in members for move in mobility.history(state, member.name))
    return [move.to for move in past if move.state == "failed"]


def _why_refused(state: State, proposal: PlanMove) -> str | None:
    """What the ledger would say against a leading move, the disruption budget apart."""
    leader, soft = state.workloads[proposal.workload], proposal.cause not in mobility.URGENT
    with state.speculation():
        try:
            reserve_for_companions(state, proposal)
        except Refused as refusal:
            return str(refusal)
        obstacle = mobility.why_cancel(state, leader, proposal.to, proposal.cause)
        return obstacle or mobility.why_unfit(state, leader, proposal.to, soft=soft)


@contextmanager
def _without(state: State, workloads: Iterable[WorkloadRecord]) -> Iterator[None]:
    with ExitStack() as stack:
        for workload in workloads:
            stack.enter_context(without_workload(state, workload.name))
        yield
