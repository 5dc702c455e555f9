"""Vertical scaling. An increase is charged when it is granted, a decrease released when it is confirmed."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, largest, occupied
from dunnage.engine.rules import Facts, Refused, set_aside
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.reservations import changes_for
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, WorkloadGranted, WorkloadUpdated
from dunnage_schemas.inbound import GrantConfirmation
from dunnage_schemas.model import Workload
from dunnage_schemas.proposals import Grant
from dunnage_schemas.quantities import NOTHING, Resources
from dunnage_schemas.records import WorkloadRecord


def after_report(old: WorkloadRecord | None, report: Workload) -> tuple[Resources | None, Resources | None]:
    """A record's `reserved` and `held` after an observation.

    While a grant is unconfirmed, a report of another amount may predate it, and so releases nothing.
    """
    on_node = report.node is not None or (old is not None and old.state == "placed")
    last = old and (occupied(old) if old.node and old.reserved is None else old.reserved)
    if not report.step or (report.reserved is None and last is None and not on_node):
        return None, None
    told, last = report.reserved or NOTHING, last or NOTHING
    unconfirmed = old.held if old and on_node else None
    reserved, held = dict(report.requests), dict(report.requests)
    waiting = False
    for name in report.step.keys() & report.requests.keys():
        if unconfirmed is None or name not in last or told.get(name) == last[name]:
            reserved[name] = held[name] = told.get(name, last.get(name, report.requests[name]))
        else:
            reserved[name], held[name] = last[name], max(unconfirmed[name], told.get(name, 0))
            waiting = True
    return Resources(reserved), Resources(held) if waiting else None


def confirm(state: State, report: GrantConfirmation, _now: datetime) -> Facts:
    """Confirm a grant that no observation will confirm, since it restores what was last observed."""
    workload = state.workloads.get(report.workload)
    if workload is None or workload.held is None or report.uid not in (None, workload.uid):
        return
    granted = workload.reserved or NOTHING
    if all(report.reserved.get(name) == granted[name] for name in workload.step.keys() & granted.keys()):
        changes = changes_for(state, replace(workload, held=None))
        yield WorkloadUpdated(workload=workload.name, changes=changes)


def grant(state: State, proposal: Grant, _now: datetime) -> Facts:
    workload = state.workloads.get(proposal.workload)
    if workload is None or workload.reserved is None or workload.node not in state.nodes:
        raise Refused("the workload is not on a known node, or has no step")
    if workload.migrating or workload.move or workload.ending:
        raise Refused("the workload is moving or shutting down")
    if workload.foreign:
        raise Refused("another scheduler resizes the workload")
    if proposal.reserved.keys() != workload.reserved.keys():
        raise Refused("the workload's requests have changed")
    node = state.nodes[workload.node]
    for name, amount in proposal.reserved.items():
        ends = workload.reserved[name], workload.requests[name]
        if not min(ends) <= amount <= max(ends) or (name in node.devices and amount != ends[0]):
            raise Refused(f"the workload no longer asks for that much {name}")
    reserved = proposal.reserved
    record = replace(workload, reserved=reserved, held=largest(occupied(workload), reserved))
    admit(state, Applicant("grant", record), node.name).require()
    if workload.standby and charge(record) != charge(workload):
        record = set_aside.with_standby(state, record)
        if len(record.standby) < len(workload.standby):
            raise Refused("it would have no room to restart after a failure")
    if reserved != workload.reserved:
        name, changes = workload.name, Changes(workloads={workload.name: record})
        yield WorkloadGranted(
            workload=name, uid=workload.uid, node=node.name, reserved=reserved, changes=changes
        )
