"""Holds: room kept for a short time on the node that another scheduler was advised to take.

A hold is a workload record in the state `expected`. Where the workload is new it is the workload's own
record, which the first report on a node turns into a running one. Where the workload is on a node already it
is a second record, which goes once the first has changed places.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from msgspec.structs import asdict, replace

from dunnage.engine.model.errors import UnknownStep
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.rules import Facts, Refused, placements
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, HoldReleased, HoldTaken, OfferAnswered
from dunnage_schemas.proposals import Advise, Claim, TakeHold
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import Hold, WorkloadRecord


def second_name(workload: str) -> str:
    return f"{workload}/hold"


def hold_of(state: State, workload: str) -> WorkloadRecord | None:
    records = (state.workloads.get(name) for name in (workload, second_name(workload)))
    return next((record for record in records if record and record.hold), None)


@contextmanager
def considered(state: State, claim: Claim, now: datetime) -> Iterator[Shape]:
    """For a moment, take the workload and its hold away, and count its fellows as members of its group."""
    workload = claim.workload
    with state.speculation():
        for name in (workload.name, second_name(workload.name)):
            state.put("workloads", name, None)
        for name in claim.fellows if workload.group else ():
            if (fellow := state.workloads.get(name)) and fellow.group != workload.group:
                state.put("workloads", name, replace(fellow, group=workload.group))
        yield shape_of(_record(state, claim, now))._replace(source=claim.source)


def _record(state: State, claim: Claim, now: datetime) -> WorkloadRecord:
    return WorkloadRecord(
        **asdict(claim.workload), state="pending", arrival=state.revision + 1, arrived_at=now
    )


def take(state: State, proposal: TakeHold, now: datetime) -> Facts:
    """Hold a node, in place of any that is held for the same workload."""
    claim, node, name = proposal.claim, proposal.node, proposal.claim.workload.name
    try:
        pipeline = state.pipeline_named(claim.workload.pipeline)
    except UnknownStep as error:
        raise Refused(str(error)) from None
    with considered(state, claim, now) as shape:
        if refusal := pipeline.refusal(shape, node):
            raise Refused(refusal)
    record, hold = _record(state, claim, now), Hold(until=now + proposal.duration)
    own, earlier = state.workloads.get(name), hold_of(state, name)
    if own and not own.hold and (own.node or own.move):
        record = replace(record, name=second_name(name))
        hold = replace(hold, beside=name, source=own.node, requests=own.requests)
        if own.node == node:
            growth = {one: max(0, size - own.requests.get(one, 0)) for one, size in record.requests.items()}
            record = replace(record, requests=Resources(growth), group=None)
    elif own and own.seen:
        # It waits again if the hold runs out, and must then have the constraints that were reported.
        record = replace(own, requests=record.requests)
    if earlier and earlier.name != record.name:
        yield release(earlier, "the workload was asked about again")
    with state.speculation():
        state.put("workloads", record.name, None)
        record = replace(placements.placed_on(state, record, node), state="expected", hold=hold)
    yield HoldTaken(
        workload=name,
        node=node,
        until=hold.until,
        explanation=replace(proposal.explanation, workload=record.name, revision=state.revision + 1, at=now),
        changes=Changes(workloads={record.name: record}),
    )


def advise(state: State, proposal: Advise, now: datetime) -> Facts:
    """Log an answer that holds nothing. It is kept for `explain`, unless a hold has that place."""
    name = proposal.explanation.workload
    if proposal.release and (earlier := hold_of(state, name)):
        yield release(earlier, "the workload was asked about again")
    key = second_name(name) if name in state.workloads else name
    decision = replace(proposal.explanation, revision=state.revision + 1, at=now)
    yield OfferAnswered(
        workload=name,
        proposed=proposal.proposed,
        decision=decision,
        changes=Changes(explanations={} if key in state.workloads else {key: decision}),
    )


def release(record: WorkloadRecord, reason: str) -> HoldReleased:
    """A workload that the platform has reported goes on waiting. Any other was known only by its hold."""
    assert record.hold is not None
    assert record.node is not None
    waiting = replace(record, state="pending", node=None, devices={}, hold=None, reason=reason)
    changes = Changes(
        workloads={record.name: waiting if record.seen else None}, explanations={record.name: None}
    )
    return HoldReleased(
        workload=record.hold.beside or record.name, node=record.node, reason=reason, changes=changes
    )


def review(state: State, now: datetime) -> Facts:
    """Release the holds that have served their purpose, or run out."""
    for record in [state.workloads[name] for name in sorted(state.flagged.of("expected"))]:
        hold = record.hold
        assert hold is not None
        own = state.workloads.get(hold.beside) if hold.beside else None
        if record.node not in state.nodes:
            yield release(record, f"the node {record.node} was removed")
        elif hold.beside and own is None:
            yield release(record, "the workload was removed")
        elif own and (own.node != hold.source or (own.node == record.node and own.requests != hold.requests)):
            fact = release(record, f"the workload was seen on {own.node or 'no node'}")
            if own.node == record.node:
                fact.changes.explanations[own.name] = replace(
                    state.explanations[record.name], workload=own.name
                )
            yield fact
        elif own and own.target == record.node:
            yield release(record, f"the move {own.move} has reserved the room")
        elif hold.until <= now and not (own and own.migrating):
            yield release(record, "the workload was not seen there in time")
