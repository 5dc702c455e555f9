"""Giving a workload a node, finding that it has none, and recording a placement that failed."""

from contextlib import AbstractContextManager, nullcontext
from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, occupied
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.rules import Facts, Refused
from dunnage.engine.rules.mobility import awaits_predecessor, fits_reservation, without_workload
from dunnage.engine.rules.rejections import BACK_OFF, owner_of, rejections_of, wait_after, why_back_off
from dunnage.engine.state import State
from dunnage.engine.usage.devices import assign
from dunnage_schemas.facts import (
    Changes,
    NodeUpdated,
    WorkloadPlaced,
    WorkloadReleased,
    WorkloadUnschedulable,
)
from dunnage_schemas.inbound import PlacementFailure, WorkloadRemoval
from dunnage_schemas.proposals import Park, Place
from dunnage_schemas.records import Explanation, Rejection, WorkloadRecord

# A node remembers the rejections of this many owners, each with this much of its reason.
_MAX_REJECTIONS, _MAX_REASON = 32, 300


def placed_on(state: State, workload: WorkloadRecord, node: str) -> WorkloadRecord:
    """A waiting workload's record once it is placed."""
    record = state.nodes[node]
    return replace(
        _unreserved(workload),
        state="placed",
        node=node,
        devices=assign(record, state.accounts.of(node), charge(workload), {}) if record.devices else {},
        reserved=occupied(workload) if workload.step else None,
        reason=None,
        not_before=None,
    )


def _unreserved(workload: WorkloadRecord) -> WorkloadRecord:
    return replace(workload, target=None, target_devices={}) if workload.target else workload


def without_reservation(state: State, workload: WorkloadRecord) -> AbstractContextManager[Shape]:
    """A waiting workload's shape, with any room that is reserved for it free meanwhile."""
    return without_workload(state, workload) if workload.target else nullcontext(shape_of(workload))


def _waiting(state: State, proposal: Place | Park) -> WorkloadRecord:
    workload = state.workloads.get(proposal.workload)
    if workload is None or workload.arrival != proposal.arrival or workload.state == "departed":
        raise Refused("the workload is gone")
    if workload.node is not None:
        raise Refused(f"the workload is already on {workload.node}")
    if workload.foreign:
        raise Refused("another scheduler places the workload")
    elsewhere = isinstance(proposal, Park) or proposal.node != workload.target
    if elsewhere and (fits_reservation(state, workload) or awaits_predecessor(state, workload)):
        raise Refused(f"room is reserved for the workload on {workload.target}")
    return workload


def place(state: State, proposal: Place, now: datetime) -> Facts:
    workload = _waiting(state, proposal)
    if refusal := why_back_off(state, workload, now, proposal.node):
        raise Refused(refusal)
    with without_reservation(state, workload) as shape:
        if refusal := state.pipeline.refusal(shape, proposal.node):
            raise Refused(refusal)
        record = placed_on(state, workload, proposal.node)
    yield decided(record, replace(proposal.explanation, revision=state.revision + 1, at=now))


def foreseen(state: State, explanation: Explanation) -> Place | None:
    """The proposal for a decision that came with its workload, if that has just arrived and is first."""
    workload, waiting = state.workloads.get(explanation.workload), state.backlog.pending
    if not (workload and explanation.winner and workload.arrival == state.revision):
        return None
    if not waiting or waiting[0][-1] != workload.name:
        return None
    node = explanation.winner.node
    return Place(workload=workload.name, arrival=workload.arrival, node=node, explanation=explanation)


def park(state: State, proposal: Park, now: datetime) -> Facts:
    workload = _waiting(state, proposal)
    with without_reservation(state, workload) as shape:
        if state.pipeline.fitting(shape).any():
            raise Refused("the workload fits now")
    reason = proposal.explanation.reason
    record = replace(_unreserved(workload), state="unschedulable", reason=reason, not_before=None)
    if record != workload:
        yield decided(record, replace(proposal.explanation, revision=state.revision + 1, at=now))


def decided(record: WorkloadRecord, explanation: Explanation) -> WorkloadPlaced | WorkloadUnschedulable:
    """The fact that says where a workload is, or that it is nowhere."""
    changes = Changes(workloads={record.name: record})
    if record.node is None:
        return WorkloadUnschedulable(
            workload=record.name, reason=explanation.reason, explanation=explanation, changes=changes
        )
    return WorkloadPlaced(
        workload=record.name,
        uid=record.uid,
        node=record.node,
        devices=record.devices,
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
        failed_on = (*workload.failed_on, workload.node)[-len(BACK_OFF) :]
        wait = wait_after(len(failed_on))
        workload = replace(workload, failed_on=failed_on, not_before=now + wait if wait else None)
        yield released(workload, f"the placement on {failed_on[-1]} failed: {failure.reason}")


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
    yield NodeUpdated(node=node.name, changes=Changes(nodes={node.name: record}))


def released(workload: WorkloadRecord, reason: str) -> WorkloadReleased:
    assert workload.node is not None
    record = replace(workload, state="pending", node=None, devices={}, held=None, hold=None, reason=reason)
    changes = Changes(workloads={workload.name: record}, explanations={workload.name: None})
    return WorkloadReleased(workload=workload.name, node=workload.node, reason=reason, changes=changes)
