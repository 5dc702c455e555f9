"""Holds: room kept for a short time on the node that another scheduler was advised to take.

A new or waiting workload is `expected` while it has a hold, and its first report on a node consumes that.
A workload that has a node already gets a second hold, which ends once the workload has changed places.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from msgspec.structs import asdict, replace

from dunnage.engine.model.claims import unassigned
from dunnage.engine.model.errors import UnknownStep
from dunnage.engine.model.shape import NO_SLOT, Shape, shape_of
from dunnage.engine.rules import Facts, Refused, rearranging, set_aside
from dunnage.engine.rules.admission import Applicant, admit, why_refused_anywhere
from dunnage.engine.rules.reservations import changes_for, departed, destination_of, reserve, with_devices
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, HoldReleased, HoldTaken, OfferAnswered
from dunnage_schemas.proposals import Advise, Claim, TakeHold
from dunnage_schemas.quantities import NOTHING, Resources
from dunnage_schemas.records import WorkloadRecord
from dunnage_schemas.reservations import Origin, Reservation


def second_name(workload: str) -> str:
    """The name under which a second hold is shown, and its explanation is stored."""
    return f"{workload}/hold"


def shown_name(hold: Reservation) -> str:
    return second_name(hold.name) if hold.origin else hold.name


def hold_of(state: State, workload: str) -> Reservation | None:
    return state.reservation("hold", workload) or state.reservation("second-hold", workload)


def all_holds(state: State) -> list[Reservation]:
    keys = (*state.reservations_by_purpose.of("hold"), *state.reservations_by_purpose.of("second-hold"))
    return sorted((state.reservations[key] for key in keys), key=shown_name)


@contextmanager
def simulate_claim(state: State, claim: Claim, now: datetime) -> Iterator[Shape]:
    """Give the shape of a claim, in a speculation without its workload and hold, and with its whole group."""
    workload, applicant = claim.workload, applicant_for(state, claim, now)
    with state.speculation():
        state.put("workloads", workload.name, None)
        for key in sorted(state.reservations_by_taker.of(workload.name)):
            state.put("reservations", key, None)
        for name in claim.group_members if workload.group else ():
            if (member := state.workloads.get(name)) and member.group != workload.group:
                state.change(changes_for(state, replace(member, group=workload.group)))
        yield shape_of(applicant.workload)._replace(source=claim.source, urgent=applicant.urgent)


def _record(state: State, claim: Claim, now: datetime) -> WorkloadRecord:
    fields = asdict(replace(unassigned(claim.workload), node=None))
    return WorkloadRecord(**fields, state="expected", arrival=state.revision + 1, arrived_at=now)


def applicant_for(state: State, claim: Claim, now: datetime) -> Applicant:
    """A workload that runs takes no slot but its own, and needs no cover if it has none."""
    record, stored = _record(state, claim, now), state.workloads.get(claim.workload.name)
    if stored and stored.state == "running":
        record = replace(record, slot=stored.slot or NO_SLOT, protected=bool(stored.standby))
    urgent = bool(state.policy.failover) and (claim.urgent or bool(stored and stored.move))
    return Applicant("hold", record, source=claim.source, urgent=urgent)


def is_newcomer(state: State, workload: str) -> bool:
    """Whether a workload has no node but that of a hold."""
    own = state.workloads.get(workload)
    return not ((own and own.state != "expected" and (own.node or own.move)) or departed(state, workload))


def why_refused(state: State, claim: Claim, now: datetime) -> str | None:
    """Why no node may be held for a claim. This is asked while the workload's present room still counts."""
    return why_refused_anywhere(state, Applicant("placement", _record(state, claim, now), together=True))


def take(state: State, proposal: TakeHold, now: datetime) -> Facts:
    """Hold a node, in place of any that is held for the same workload."""
    claim, node, name = proposal.claim, proposal.node, proposal.claim.workload.name
    record, until = _record(state, claim, now), now + proposal.duration
    if refusal := why_refused(state, claim, now):
        raise Refused(refusal)
    applicant, is_new = applicant_for(state, claim, now), is_newcomer(state, name)
    try:
        with simulate_claim(state, claim, now):
            admission = admit(state, applicant, node)
            way = rearranging.way_on(state, applicant, node) if is_new and not admission.node else None
            if way:
                way.shifts.simulate(state)
                admission = admit(state, applicant, node)
    except UnknownStep as error:
        raise Refused(str(error)) from None
    admission.require()
    if way:
        yield from way.shifts.facts(state)
    own = state.workloads.get(name)
    if not is_new:
        origin = Origin(node=own.node if own else None, requests=own.requests if own else NOTHING)
        hold = reserve(record, "second-hold", node, until=until, origin=origin, slot=own and own.slot)
        if origin.node == node:
            growth = {key: max(0, size - origin.requests.get(key, 0)) for key, size in hold.requests.items()}
            hold = replace(hold, requests=Resources(growth), group=None)
    else:
        if own and own.seen:
            # It waits again if the hold runs out, and must then have the constraints that were reported.
            record = replace(own, requests=record.requests, reserved=None, reason=None, not_before=None)
        hold = set_aside.with_slot(state, reserve(record, "hold", node, until=until))
        hold = set_aside.with_standby(state, hold, admission.standby)
    if (earlier := hold_of(state, name)) and earlier.key != hold.key:
        yield release(state, earlier, "the workload was asked about again")
    hold = with_devices(state, hold)
    changes = Changes(workloads={}, reservations={hold.key: hold})
    if not hold.origin:
        for room in filter(None, (state.reservation("purchase", name), state.reservation("freed", name))):
            changes.reservations[room.key] = None
        changes.workloads[name] = replace(record, state="expected", node=node, devices=hold.devices)
    revision = state.revision + 1
    explanation = replace(proposal.explanation, workload=shown_name(hold), revision=revision, at=now)
    yield HoldTaken(workload=name, node=node, until=until, explanation=explanation, changes=changes)


def advise(state: State, proposal: Advise, now: datetime) -> Facts:
    """Log an answer that holds nothing. It is kept for `explain`, unless a hold has that place."""
    name = proposal.explanation.workload
    if proposal.release and (earlier := hold_of(state, name)):
        yield release(state, earlier, "the workload was asked about again")
    key = second_name(name) if name in state.workloads else name
    taken = key in state.workloads or state.reservation("second-hold", name)
    decision = replace(proposal.explanation, revision=state.revision + 1, at=now)
    changes = Changes(explanations={} if taken else {key: decision})
    yield OfferAnswered(workload=name, proposed=proposal.proposed, decision=decision, changes=changes)


def release(state: State, hold: Reservation, reason: str) -> HoldReleased:
    """A workload that the platform has reported goes on waiting. Any other was known only by its hold."""
    assert hold.node is not None
    changes = Changes(reservations={hold.key: None}, explanations={shown_name(hold): None})
    if not hold.origin:
        record = state.workloads[hold.name]
        waiting = (
            replace(unassigned(record), state="pending", node=None, reason=reason) if record.seen else None
        )
        changes = replace(changes, workloads={hold.name: waiting})
    return HoldReleased(workload=hold.name, node=hold.node, reason=reason, changes=changes)


def review(state: State, now: datetime) -> Facts:
    """Release the holds that have served their purpose, or run out."""
    for hold in all_holds(state) if state.reservations else ():
        origin, own = hold.origin, state.workloads.get(hold.name)
        if hold.node not in state.nodes:
            yield release(state, hold, f"the node {hold.node} was removed")
        elif own is None and not departed(state, hold.name):
            yield release(state, hold, "the workload was removed")
        elif origin and _has_changed_places(own, origin, hold):
            fact = release(state, hold, f"the workload was seen on {(own and own.node) or 'no node'}")
            if own and own.node == hold.node and (decision := state.explanations.get(shown_name(hold))):
                fact.changes.explanations[own.name] = replace(decision, workload=own.name)
            yield fact
        elif destination_of(state, hold.name) == hold.node:
            yield release(state, hold, "a move has reserved the room")
        elif hold.until and hold.until <= now and not (origin and own and own.migrating):
            yield release(state, hold, "the workload was not seen there in time")


def _has_changed_places(workload: WorkloadRecord | None, origin: Origin, hold: Reservation) -> bool:
    """Whether a workload has left its node since its second hold was taken, or has been resized there."""
    if workload is None:
        return origin.node is not None
    return workload.node != origin.node or (
        workload.node == hold.node and workload.requests != origin.requests
    )
