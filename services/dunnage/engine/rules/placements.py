"""Giving a workload a node, finding that it has none, and recording a placement that failed."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.amounts import occupied
from dunnage.engine.model.claims import claims_of, keeping, unassigned
from dunnage.engine.rules import Facts, Refused, rearranging, set_aside
from dunnage.engine.rules.admission import Admission, Applicant, Search, admit
from dunnage.engine.rules.rejections import BACK_OFF, owner_of, rejections_of, wait_after, why_back_off
from dunnage.engine.rules.reservations import (
    backfilling,
    changes_for,
    destination_of,
    ended,
    with_devices,
    without_workload,
)
from dunnage.engine.state import State
from dunnage.engine.usage.assignment import assigned
from dunnage_schemas import facts
from dunnage_schemas.inbound import PlacementFailure, WorkloadRemoval
from dunnage_schemas.proposals import Park, Place
from dunnage_schemas.records import Explanation, Rejection, Standby, WorkloadRecord
from dunnage_schemas.reservations import Occupant, Reservation

# A node remembers the rejections of this many owners, each with this much of its reason.
_MAX_REJECTIONS, _MAX_REASON = 32, 300


def _placed_on(
    state: State,
    workload: WorkloadRecord,
    node: str,
    room: Reservation | None = None,
    standby: tuple[Standby, ...] | None = None,
) -> WorkloadRecord:
    """A waiting workload's record once it is placed. It gets what `room` has, or else `standby`."""
    reserved = occupied(workload) if workload.step else None
    record = replace(workload, state="placed", node=node, reserved=reserved, reason=None, not_before=None)
    if room:
        record = keeping(replace(record, devices=room.devices, slot=room.slot, standby=room.standby), room)
    else:
        record = set_aside.with_standby(state, set_aside.with_slot(state, record), standby)
    if claims_of(record) or (state.nodes[node].devices and not record.devices):
        with without_workload(state, workload.name):
            return assigned(state.accounts, state.nodes[node], record)
    return record


def simulate_placement(state: State, workload: Occupant, search: Search, together: bool = False) -> Admission:
    """Admit a waiting workload or a headroom slot, and charge it to its node in the caller's speculation."""
    admission = admit(state, Applicant("placement", workload, together=together), search)
    if admission.node is None:
        return admission
    if isinstance(workload, Reservation):
        state.put("reservations", workload.key, with_devices(state, replace(workload, node=admission.node)))
    else:
        record = _placed_on(state, workload, admission.node, standby=admission.standby)
        for key in ended(state, record.name):
            state.put("reservations", key, None)
        state.put("workloads", record.name, record)
    return admission


def simulate_way(state: State, workload: WorkloadRecord, way: rearranging.Way) -> None:
    """Place a waiting workload where room that is set aside makes way for it, in the caller's speculation."""
    way.shifts.simulate(state)
    simulate_placement(state, workload, lambda _: way.node)


def fits_somewhere(state: State, workload: WorkloadRecord) -> bool:
    """Whether a waiting workload would be admitted to some node."""
    if node_kept_for(state, workload):
        return True
    return admit(state, Applicant("placement", workload), state.pipeline.any_fitting).node is not None


def node_kept_for(state: State, workload: WorkloadRecord, together: bool = False) -> str | None:
    """The node on which room was bought or freed for a waiting workload, if it would admit it by now."""
    room = state.reservation("purchase", workload.name) or state.reservation("freed", workload.name)
    if room is None or room.node is None or room.node in rejections_of(state, workload):
        return None
    return admit(state, Applicant("placement", workload, together=together), room.node).node


def fits_reservation(state: State, workload: WorkloadRecord) -> bool:
    """Whether a waiting successor can have the room that a move reserved for it."""
    node = destination_of(state, workload.name)
    return node is not None and admit(state, Applicant("placement", workload), node).node is not None


def awaits_predecessor(state: State, workload: WorkloadRecord) -> bool:
    """Whether all that keeps a successor from its room is the workload that is shutting down for it."""
    if workload.move is None or destination_of(state, workload.name) is None:
        return False
    predecessor = state.workloads.get(state.moves[workload.move].workload)
    if predecessor is None or not predecessor.ending or fits_reservation(state, workload):
        return False
    with without_workload(state, predecessor.name):
        return fits_reservation(state, workload)


def _waiting(state: State, proposal: Place | Park) -> WorkloadRecord:
    workload = state.workloads.get(proposal.workload)
    if workload is None or workload.arrival != proposal.arrival:
        raise Refused("the workload is gone")
    if workload.node:
        raise Refused(f"the workload is already on {workload.node}")
    if workload.foreign:
        raise Refused("another scheduler places the workload")
    reserved = destination_of(state, workload.name)
    elsewhere = reserved and (isinstance(proposal, Park) or proposal.node != reserved)
    if elsewhere and (fits_reservation(state, workload) or awaits_predecessor(state, workload)):
        raise Refused(f"room is reserved for the workload on {reserved}")
    return workload


def place(state: State, proposal: Place, now: datetime, together: bool = False) -> Facts:
    workload = _waiting(state, proposal)
    if refusal := why_back_off(state, workload, now, proposal.node):
        raise Refused(refusal)
    applicant = Applicant("placement", workload, together=together)

    def admitted() -> facts.Fact:
        (admission := admit(state, applicant, proposal.node)).require()
        return placed(state, proposal, now, standby=admission.standby)

    try:
        if workload.runtime:
            with state.speculation(), backfilling(state, workload, now):
                fact = admitted()
        else:
            fact = admitted()
    except Refused:
        # An atomic plan logs only its own reservations, so nothing makes way for it.
        if together or not (way := rearranging.way_on(state, applicant, proposal.node)):
            raise
        yield from way.shifts.facts(state)
        fact = admitted()
    yield fact


def placed(
    state: State,
    proposal: Place,
    now: datetime,
    room: Reservation | None = None,
    standby: tuple[Standby, ...] | None = None,
) -> facts.Fact:
    """The fact of a placement that has been admitted."""
    record = _placed_on(state, state.workloads[proposal.workload], proposal.node, room, standby)
    if record.volume_claims:
        record = replace(record, placed_at=now)
    if record.runtime or record.setbacks:
        record = replace(record, started_at=now if record.runtime else None, setbacks=0)
    return _logged(state, record, proposal.explanation, now)


def _logged(state: State, record: WorkloadRecord, explanation: Explanation, now: datetime) -> facts.Fact:
    explanation = replace(explanation, revision=state.revision + 1, at=now)
    return decided(record, explanation, changes_for(state, record))


def early_placement(state: State, explanation: Explanation) -> Place | None:
    """The proposal for a decision that came with its request, if the workload is new and first in line."""
    workload, waiting = state.workloads.get(explanation.workload), state.backlog.pending
    if not (workload and explanation.winner and workload.arrival == state.revision):
        return None
    if not waiting or waiting[0][-1] != workload.name:
        return None
    node = explanation.winner.node
    return Place(workload=workload.name, arrival=workload.arrival, node=node, explanation=explanation)


def park(state: State, proposal: Park, now: datetime) -> Facts:
    workload = _waiting(state, proposal)
    if fits_somewhere(state, workload):
        raise Refused("the workload fits now")
    record = replace(workload, state="unschedulable", reason=proposal.explanation.reason, not_before=None)
    if record != workload:
        yield _logged(state, record, proposal.explanation, now)


def decided(
    record: WorkloadRecord, explanation: Explanation, changes: facts.Changes | None = None
) -> facts.Fact:
    """The fact that says where a workload is, or that it is nowhere."""
    changes = changes or facts.Changes(workloads={record.name: record})
    if record.node is None:
        return facts.WorkloadUnschedulable(
            workload=record.name, reason=explanation.reason, explanation=explanation, changes=changes
        )
    return facts.WorkloadPlaced(
        workload=record.name,
        uid=record.uid,
        node=record.node,
        devices=record.devices,
        volume_claims=record.volume_claims,
        device_claims=record.device_claims,
        reason=explanation.reason,
        explanation=explanation,
        changes=changes,
    )


def fail(state: State, failure: PlacementFailure, now: datetime) -> Facts:
    workload = state.workloads.get(failure.workload)
    if workload is None or workload.state != "placed" or workload.node is None:
        return
    revision = state.explanations[workload.name].revision
    if failure.node in (None, workload.node) and failure.revision in (None, revision):
        reason = f"the placement on {workload.node} failed: {failure.reason}"
        for each in (workload, *_awaiting_same_volume(state, workload, workload.node)):
            failed_on = (*each.failed_on, workload.node)[-len(BACK_OFF) :]
            wait = wait_after(len(failed_on))
            failed = replace(each, failed_on=failed_on, not_before=now + wait if wait else None)
            yield released(state, failed, reason)


def _awaiting_same_volume(state: State, workload: WorkloadRecord, node: str) -> list[WorkloadRecord]:
    """The others on a node that share a volume with a workload which the platform has not begun to make.

    They fail with the workload, because any that stayed would draw it back to the node.
    """
    wanted = {claim.name for claim in workload.volume_claims if claim.provisioned and not claim.given}
    if not wanted:
        return []
    others = sorted((state.accounts.of(node).names & state.flagged.of("placed")) - {workload.name})
    records = (state.workloads[name] for name in others)
    return [other for other in records if any(claim.name in wanted for claim in other.volume_claims)]


def reject(state: State, workload: WorkloadRecord, removal: WorkloadRemoval, now: datetime) -> Facts:
    """Count a rejection against the workload's owner. Workloads that were placed together count once."""
    node = state.nodes.get(removal.rejected_by or "")
    if node is None or workload.daemon:
        return
    decision, rejections = state.explanations.get(workload.name), rejections_of(state, workload)
    placed_in = decision.revision if decision else workload.arrival
    earlier = {name: last.streak for name, last in rejections.items() if last.revision < placed_in}
    if node.name in rejections and node.name not in earlier:
        return
    rejection = Rejection(
        workload=workload.name,
        reason=(removal.reason or "no reason given")[:_MAX_REASON],
        at=now,
        revision=state.revision + 1,
        streak=1 + max(earlier.values(), default=0),
    )
    entries = node.rejections | {owner_of(workload): rejection}
    latest = sorted(entries.items(), key=lambda entry: entry[1].revision)[-_MAX_REJECTIONS:]
    record = replace(node, rejections=dict(latest))
    yield facts.NodeUpdated(node=node.name, changes=facts.Changes(nodes={node.name: record}))


def released(state: State, workload: WorkloadRecord, reason: str) -> facts.WorkloadReleased:
    """The fact that makes a placed or expected workload wait again."""
    assert workload.node is not None
    record = replace(
        set_aside.without(unassigned(workload)),
        state="pending",
        node=None,
        held=None,
        placed_at=None,
        reason=reason,
    )
    if record.eviction:
        record = replace(record, eviction=None, ending=False, overdue=False)
    changes = changes_for(state, record, explanations={workload.name: None})
    return facts.WorkloadReleased(workload=workload.name, node=workload.node, reason=reason, changes=changes)
