"""The way into the rules. Each function applies the facts that it returns.

Planners try their ideas with these functions inside a speculation, and the ledger commits with them, so the
two cannot disagree.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple, assert_never

from msgspec.structs import replace

from dunnage.engine.rules import (
    Facts,
    Refused,
    atomic_plans,
    brakes,
    configuration,
    fleet_limits,
    grants,
    holds,
    metrics,
    moves,
    node_controls,
    nodes,
    notes,
    placements,
    plain_objects,
    pools,
    ratios,
    requests,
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
from dunnage_schemas.model import Metric, Node, Pool, Workload
from dunnage_schemas.policy import Policy, PolicyExtension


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
    return settle(state, _proposed(state, proposal, now))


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
    if isinstance(data, inbound.PlacementRequest):
        return _answered(requests.ask(state, data, now), data, data.name)
    if isinstance(data, Workload):
        return workloads.observe(state, data, now, asking=True)
    return _observed(state, data, now, now)


def _observed(state: State, data: Schema, at: datetime, now: datetime) -> Facts:
    match data:
        case Workload():
            return workloads.observe(state, data, now)
        case inbound.WorkloadRemoval():
            return brakes.remove(state, "workloads", data, now)
        case Node():
            return nodes.observe(state, data, now)
        case inbound.NodeRemoval():
            return brakes.remove(state, "nodes", data, now)
        case Metric():
            return metrics.record_metric(state, data, at, now)
        case inbound.PlacementFailure():
            return placements.fail(state, data, now)
        case inbound.GrantConfirmation():
            return grants.confirm(state, data)
        case inbound.SyncStart():
            return syncs.start_sync(state, data, now)
        case inbound.SyncFinish():
            return syncs.finish_sync(state, data, now)
        case inbound.SyncListing():
            return syncs.sweep(state, data, now)
        case PolicyExtension():
            return configuration.extend_policy(state, data)
        case Policy():
            return configuration.change_policy(state, data)
        case Pool():
            return pools.observe(state, data, now)
        case inbound.PoolConfirmation():
            return pools.confirm(state, data, now)
        case inbound.PoolSurvey():
            return surveys.survey(state, data, now)
        case inbound.PoolDelay():
            return surveys.delay(state, data, now)
        case inbound.NodeMatch():
            return surveys.match(state, data)
        case inbound.PoolFailure():
            return pools.fail(state, data, now)
        case inbound.PoolRemoval():
            return pools.remove(state, data, now)
        case inbound.MoveStart():
            return moves.start(state, data.id, now)
        case inbound.RatiosApplied():
            return ratios.applied(state, data, now)
        case inbound.MovePreparation():
            return moves.prepare(state, data, now)
        case inbound.MoveFinish():
            return moves.finish(state, data, now)
        case inbound.MoveRequest():
            return _answered(moves.request(state, data, now), data, data.workload)
        case inbound.CancelRequest():
            return _answered(moves.cancel(state, data, now), data, data.workload)
        case inbound.DrainRequest():
            return _answered(node_controls.drain(state, data.node), data, data.node)
        case inbound.UndrainRequest():
            return _answered(node_controls.undrain(state, data.node, now), data, data.node)
        case inbound.RemovalConfirmation():
            return brakes.confirm(state, now)
        case inbound.PauseRequest() | inbound.ResumeRequest():
            return status.pause(state, isinstance(data, inbound.PauseRequest))
        case _ if type(data) in plain_objects.KIND_OF:
            return plain_objects.judge(state, data, now)
    raise TypeError(f"{type(data).__name__} is not an inbound event")


def _answered(facts: Facts, request: Schema, name: str) -> Facts:
    try:
        yield from facts
    except Refused as refusal:
        yield RequestRefused(request=inbound.TYPE_OF[type(request)], name=name, reason=str(refusal))


def _proposed(state: State, proposal: proposals.Proposal, now: datetime) -> Facts:
    match proposal:
        case proposals.Place():
            return placements.place(state, proposal, now)
        case proposals.Park():
            return placements.park(state, proposal, now)
        case proposals.Grant():
            return grants.grant(state, proposal)
        case proposals.PlanMove():
            return moves.plan(state, proposal, now)
        case proposals.AtomicPlan():
            return atomic_plans.commit(state, proposal, now)
        case proposals.StartMove():
            return moves.start(state, proposal.id, now)
        case proposals.SetRatios():
            return ratios.set_ratios(state, proposal, now)
        case proposals.SetMarks():
            return node_controls.set_marks(state, proposal)
        case proposals.Close():
            return node_controls.close(state, proposal)
        case proposals.Reopen():
            return node_controls.reopen(state, proposal)
        case proposals.Resize():
            return pools.resize(state, proposal, now)
        case proposals.TakeHold():
            return holds.take(state, proposal, now)
        case proposals.Advise():
            return holds.advise(state, proposal, now)
        case proposals.SetNote():
            return notes.set_note(state, proposal)
    assert_never(proposal)
