"""Observations of workloads. The platform is believed, even where that overloads a node."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.rules import Facts, grants, moves
from dunnage.engine.rules.identity import (
    Identity,
    are_namesakes,
    bury,
    forget,
    is_stale,
    removes,
    reported_fields,
)
from dunnage.engine.rules.seating import reseated
from dunnage.engine.shape import shape_of
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, RecordsKept, WorkloadRemoved, WorkloadUpdated
from dunnage_schemas.model import Workload
from dunnage_schemas.records import WorkloadRecord


def observe(state: State, report: Workload, now: datetime) -> Facts:
    old = state.workloads.get(report.name)
    if is_stale(state, "workload", report, old):
        return
    if old and are_namesakes(report, old):
        if report.created_at and old.created_at and report.created_at < old.created_at:
            return
        yield from remove(state, old, now)
    elif old and old.move:
        yield from moves.follow(state, state.moves[old.move], report, now)
    old = state.workloads.get(report.name)
    record = reseated(state, _updated(old, report, now, state.revision + 1))
    if record != old:
        outdated = old and old.node != record.node and report.name in state.explanations
        changes = Changes(
            workloads={report.name: replace(record, seen=state.revision + 1)},
            explanations={report.name: None} if outdated else {},
        )
        yield WorkloadUpdated(workload=report.name, changes=changes)


def _updated(old: WorkloadRecord | None, report: Workload, now: datetime, revision: int) -> WorkloadRecord:
    fields = reported_fields(report, old)
    fields["reserved"], fields["held"] = grants.after_report(old, report)
    if old is None:
        fields["devices"] = report.devices if report.node else {}
        return WorkloadRecord(
            **fields, state="running" if report.node else "pending", arrival=revision, arrived_at=now
        )
    if report.node:
        fields["devices"] = report.devices or (old.devices if old.node == report.node else {})
        return replace(old, **fields, state="running", reason=None, failed_on=(), not_before=None)
    if old.state == "placed":
        return replace(old, **fields | {"node": old.node, "devices": old.devices})
    record = replace(old, **fields | {"devices": {}})
    if old.state != "running" and shape_of(record) == shape_of(old):
        return record
    return replace(record, state="pending", reason=None)


def remove(state: State, removal: Identity, now: datetime) -> Facts:
    """Forget a workload, with its explanation, moves and metrics."""
    name = removal.name
    old = state.workloads.get(name)
    if old is None or not removes(removal, old):
        if tombstones := bury(state, "workload", now, removal):
            yield RecordsKept(changes=Changes(tombstones=tombstones))
        return
    if old.move:
        yield from moves.end(state, state.moves[old.move], "cancelled", "the workload was removed", now)
    yield from forget("metrics", state.metrics_by_owner.of(("workload", name)))
    changes = Changes(
        workloads={name: None},
        explanations={name: None} if name in state.explanations else {},
        moves=dict.fromkeys(sorted(state.moves_by_workload.of(name))),
        tombstones=bury(state, "workload", now, old, removal),
    )
    yield WorkloadRemoved(workload=name, changes=changes)
