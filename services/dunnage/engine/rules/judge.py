"""The entry points of the rules. Each function applies the facts that it returns.

Planners try their ideas with these functions inside a speculation, and the ledger commits with them, so the
two cannot disagree.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from dunnage.engine.rules import (
    Facts,
    Refused,
    atomic_plans,
    brakes,
    configuration,
    evictions,
    fleet_limits,
    freed_room,
    grants,
    group_moves,
    holds,
    maintenance,
    metrics,
    moves,
    node_controls,
    nodes,
    placements,
    plain_objects,
    pools,
    purchases,
    ratios,
    requests,
    slots,
    status,
    surveys,
    syncs,
    workloads,
)
from dunnage.engine.rules.identity import STALE, is_stale
from dunnage.engine.state import State
from dunnage_schemas import inbound, proposals
from dunnage_schemas.base import Schema
from dunnage_schemas.facts import Fact, RecordsKept, RequestRefused
from dunnage_schemas.model import CapacityReservation, Metric, Node, Pool, Workload
from dunnage_schemas.policy import Policy, PolicyExtension

_Rules = dict[type, Callable[[State, Any, datetime], Facts]]

# A kind of object that is not listed here is stored by `plain_objects`.
_EVENT_RULES: _Rules = {
    Workload: workloads.observe,
    Node: nodes.observe,
    Pool: pools.observe,
    CapacityReservation: slots.observe,
    Policy: configuration.set_policy,
    PolicyExtension: configuration.set_policy,
    inbound.WorkloadRemoval: brakes.remove,
    inbound.NodeRemoval: brakes.remove,
    inbound.RemovalConfirmation: brakes.confirm,
    inbound.PlacementRequest: requests.ask,
    inbound.PlacementFailure: placements.fail,
    inbound.GrantConfirmation: grants.confirm,
    inbound.SyncStart: syncs.start_sync,
    inbound.SyncListing: syncs.sweep,
    inbound.SyncFinish: syncs.finish_sync,
    inbound.PoolConfirmation: pools.confirm,
    inbound.PoolFailure: pools.fail,
    inbound.PoolRemoval: pools.remove,
    inbound.PoolSurvey: surveys.survey,
    inbound.PoolDelay: surveys.delay,
    inbound.NodeMatch: surveys.match,
    inbound.RatiosApplied: ratios.applied,
    inbound.MoveRequest: moves.request,
    inbound.MoveStart: moves.start,
    inbound.MovePreparation: moves.prepare,
    inbound.MoveFinish: moves.finish,
    inbound.CancelRequest: moves.cancel,
    inbound.CordonRequest: node_controls.cordon,
    inbound.DrainRequest: node_controls.drain,
    inbound.UndrainRequest: maintenance.undrain,
    inbound.MaintenanceRequest: maintenance.request,
    inbound.MaintenanceReport: maintenance.report,
    inbound.MaintenanceEnd: maintenance.end,
    inbound.PauseRequest: status.pause,
    inbound.ResumeRequest: status.pause,
}
# The events whose rule may refuse them, each with the field that names what it concerns.
_REQUESTS: dict[type, str] = {
    inbound.PlacementRequest: "name",
    inbound.MoveRequest: "workload",
    inbound.CancelRequest: "workload",
    inbound.CordonRequest: "node",
    inbound.DrainRequest: "node",
    inbound.UndrainRequest: "node",
    inbound.MaintenanceRequest: "selection",
    inbound.MaintenanceReport: "node",
}
_PROPOSAL_RULES: _Rules = {
    proposals.Place: placements.place,
    proposals.Park: placements.park,
    proposals.Grant: grants.grant,
    proposals.PlanMove: group_moves.plan,
    proposals.StartMove: moves.start,
    proposals.AtomicPlan: atomic_plans.commit,
    proposals.FreeRoom: freed_room.free,
    proposals.Disband: evictions.disband,
    proposals.SetRatios: ratios.set_ratios,
    proposals.SetMarks: node_controls.set_marks,
    proposals.Close: node_controls.close,
    proposals.Reopen: node_controls.reopen,
    proposals.AdvanceTurn: maintenance.advance,
    proposals.Resize: pools.resize,
    proposals.Reserve: purchases.join,
    proposals.TakeHold: holds.take,
    proposals.Advise: holds.advise,
    proposals.SetNote: status.set_note,
}


class Piece(NamedTuple):
    """Some of a rule's facts, which have been applied."""

    facts: list[Fact]
    last: bool


# Says whether a piece with so many facts is to end.
IsFull = Callable[[int], bool]


def settle(state: State, facts: Iterable[Fact]) -> list[Fact]:
    """Number and apply a rule's facts as it gives them."""
    return [_applied(state, fact) for fact in facts]


def _applied(state: State, fact: Fact) -> Fact:
    fact = replace(fact, revision=state.revision + 1, inbox=state.inbox)
    state.apply(fact)
    return fact


def settle_in_pieces(state: State, facts: Iterable[Fact], is_full: IsFull) -> Iterator[Piece]:
    """Like `settle`. Nothing else may change the state between two pieces."""
    settled: list[Fact] = []
    for fact in facts:
        if settled and is_full(len(settled)):
            yield Piece(settled, last=False)
            settled = []
        settled.append(_applied(state, fact))
    yield Piece(settled, last=True)


def observe(state: State, data: Schema, now: datetime, **envelope: Any) -> list[Fact]:
    """Judge an inbound event in one piece. `envelope` is as for `observe_in_pieces`."""
    (piece,) = observe_in_pieces(state, data, now, lambda _: False, **envelope)
    return piece.facts


def observe_in_pieces(
    state: State,
    data: Schema,
    now: datetime,
    is_full: IsFull,
    *,
    sequence: int | None = None,
    receipt: str | None = None,
    at: datetime | None = None,
    asking: bool = False,
) -> Iterator[Piece]:
    """Judge an inbound event, which happened `at` and has the inbox `sequence`. Raises `Invalid`.

    An event whose `receipt` is still kept is a repeat. With `asking`, it comes from `apply` or a placement
    request and not from the platform, and its sender is told if it is dropped as stale.
    Only the last piece records the event as judged, so a ledger that takes over earlier judges it again.
    """
    repeated = receipt in state.receipts
    facts: list[Fact] = []
    if not repeated:
        asking = asking or isinstance(data, inbound.PlacementRequest)
        rule = _judged(state, data, at or now, now, asking=asking)
        for piece in settle_in_pieces(state, rule, is_full):
            facts = piece.facts
            if not piece.last:
                yield piece
    # A repeat of a refused placement request must be judged again, or it would pass for granted.
    refused = facts and isinstance(facts[-1], RequestRefused) and isinstance(data, inbound.PlacementRequest)
    if receipt is not None and not repeated and not refused:
        facts = facts or settle(state, [RecordsKept()])
        facts[-1] = replace(facts[-1], changes=replace(facts[-1].changes, receipts={receipt: now}))
        state.put("receipts", receipt, now)
    if sequence is not None:
        state.inbox = sequence
        if facts:
            facts[-1] = replace(facts[-1], inbox=sequence)
    yield Piece(facts, last=True)


def accept(state: State, proposal: proposals.Proposal, now: datetime) -> list[Fact]:
    """Judge a proposal. Raises `Refused`, with nothing changed."""
    if state.undecidable and not isinstance(proposal, proposals.SetNote):
        raise Refused(state.undecidable)
    return settle(state, _PROPOSAL_RULES[type(proposal)](state, proposal, now))


def attempt(state: State, proposal: proposals.Proposal, now: datetime) -> bool:
    """Apply a proposal if it holds."""
    try:
        accept(state, proposal, now)
    except Refused:
        return False
    return True


def _judged(state: State, data: Schema, at: datetime, now: datetime, *, asking: bool) -> Facts:
    fleet_limits.check(state, data)
    if state.removals and isinstance(data, Node | Workload):
        yield from brakes.before_report(state, data, now, asking=asking)
    yield from _from_requester(state, data, now) if asking else _observed(state, data, at, now)


def _from_requester(state: State, data: Schema, now: datetime) -> Facts:
    if isinstance(data, Node | Workload):
        kind, records = ("node", state.nodes) if isinstance(data, Node) else ("workload", state.workloads)
        if is_stale(state, kind, data, records.get(data.name)):
            reason = f"{STALE}: {data.name}"
            return iter([RequestRefused(request=inbound.TYPE_OF[type(data)], name=data.name, reason=reason)])
    if type(data) is Workload:
        return workloads.observe(state, data, now, asking=True)
    return _observed(state, data, now, now)


def _observed(state: State, data: Schema, at: datetime, now: datetime) -> Facts:
    if isinstance(data, Metric):
        return metrics.record_metric(state, data, at, now)
    facts = _EVENT_RULES.get(type(data), plain_objects.judge)(state, data, now)
    return _answered(facts, data) if type(data) in _REQUESTS else facts


def _answered(facts: Facts, request: Any) -> Facts:
    """A request that cannot be met is logged as refused, under the name of what it concerns."""
    try:
        yield from facts
    except Refused as refusal:
        name = getattr(request, _REQUESTS[type(request)])
        yield RequestRefused(request=inbound.TYPE_OF[type(request)], name=name, reason=str(refusal))
