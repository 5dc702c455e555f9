"""Giving a workload a node, finding that it has none, and taking back a placement that failed."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from dunnage.engine.amounts import charge, occupied
from dunnage.engine.devices import assign
from dunnage.engine.rules import Facts, Refused
from dunnage.engine.shape import shape_of
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, WorkloadPlaced, WorkloadReleased, WorkloadUnschedulable
from dunnage_schemas.inbound import PlacementFailure
from dunnage_schemas.proposals import Park, Place
from dunnage_schemas.records import Explanation, WorkloadRecord

# The wait after each failure in a row, in seconds. The last one repeats.
_BACK_OFF = (0, 1, 2, 4, 8, 16, 32, 60)


def placed_on(state: State, workload: WorkloadRecord, node: str) -> WorkloadRecord:
    """A waiting workload's record once it is placed."""
    record = state.nodes[node]
    return replace(
        workload,
        state="placed",
        node=node,
        devices=assign(record, state.accounts.of(node), charge(workload), {}) if record.devices else {},
        reserved=occupied(workload) if workload.step else None,
        reason=None,
        not_before=None,
    )


def _waiting(state: State, proposal: Place | Park) -> WorkloadRecord:
    workload = state.workloads.get(proposal.workload)
    if workload is None or workload.arrival != proposal.arrival:
        raise Refused("the workload is gone")
    if workload.node is not None:
        raise Refused(f"the workload is already on {workload.node}")
    return workload


def place(state: State, proposal: Place, now: datetime) -> Facts:
    workload = _waiting(state, proposal)
    if refusal := state.pipeline.refusal(shape_of(workload), proposal.node):
        raise Refused(refusal)
    record = placed_on(state, workload, proposal.node)
    yield decided(record, replace(proposal.explanation, revision=state.revision + 1, at=now))


def park(state: State, proposal: Park, now: datetime) -> Facts:
    workload = _waiting(state, proposal)
    if state.pipeline.fitting(shape_of(workload)).any():
        raise Refused("the workload fits now")
    record = replace(workload, state="unschedulable", reason=proposal.explanation.reason, not_before=None)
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
        failed_on = (*workload.failed_on, workload.node)[-len(_BACK_OFF) :]
        wait = timedelta(seconds=_BACK_OFF[len(failed_on) - 1])
        workload = replace(workload, failed_on=failed_on, not_before=now + wait if wait else None)
        yield released(workload, f"the placement on {failed_on[-1]} failed: {failure.reason}")


def released(workload: WorkloadRecord, reason: str) -> WorkloadReleased:
    assert workload.node is not None
    record = replace(workload, state="pending", node=None, devices={}, held=None, reason=reason)
    changes = Changes(workloads={workload.name: record}, explanations={workload.name: None})
    return WorkloadReleased(workload=workload.name, node=workload.node, reason=reason, changes=changes)
