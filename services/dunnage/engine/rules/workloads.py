"""The rules for reports and removals of workloads. The platform is believed, even if a node is overloaded."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.claims import keeping, unassigned
from dunnage.engine.model.shape import shape_of
from dunnage.engine.rules import Facts, freed_room, grants, identity, moves, placements, set_aside, succession
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.reservations import changes_for, departed, ended, with_devices
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, WorkloadRemoved, WorkloadUpdated
from dunnage_schemas.inbound import WorkloadRemoval
from dunnage_schemas.model import Workload
from dunnage_schemas.records import WorkloadRecord
from dunnage_schemas.reservations import Reservation

# The states of a workload that has room on a node where it has not been seen.
_UNSEEN = ("placed", "expected")


def observe(state: State, report: Workload, now: datetime, *, asking: bool = False) -> Facts:
    """With `asking`, the report is a user's wish: having no node does not say that it has stopped."""
    old = state.workloads.get(report.name)
    if identity.is_stale(state, "workload", report, old or departed(state, report.name)):
        return
    if old and identity.are_namesakes(report, old):
        if identity.was_created_before(report, old, min(old.arrived_at, now)):
            return
        yield from remove(state, old, now)
        old = state.workloads.get(report.name)
    if room := departed(state, report.name):
        yield from _succeed(state, room, report, now)
    elif old and old.state == "running":
        if asking and not report.node:
            report = replace(report, node=old.node, devices=old.devices, migrating=old.migrating)
        elif report.version is not None and report.version == old.version:
            report = _repeated(state, old, report)
        if old.move:
            report = moves.until_confirmed(state.moves[old.move], old, report)
            yield from moves.follow(state, state.moves[old.move], report, now)
    elif old and old.state in _UNSEEN and not report.node and (why := why_misfit(state, old, report, now)):
        yield placements.released(state, old, f"it changed before it started, and {why}")
    if departed(state, report.name):
        return
    old = state.workloads.get(report.name)
    record = with_devices(state, updated(old, report, now, state.revision + 1))
    record = set_aside.after_report(state, old, record)
    if record != old:
        outdated = old and old.node != record.node and report.name in state.explanations
        record = replace(record, seen=state.revision + 1)
        if old and old.eviction:
            outdated = False
        changes = changes_for(state, record, explanations={report.name: None} if outdated else {})
        if record.nominated and record.nominated != (old and old.nominated):
            changes.reservations.update(freed_room.nomination(state, record, now))
        yield WorkloadUpdated(workload=report.name, changes=changes)


def _repeated(state: State, old: WorkloadRecord, report: Workload) -> Workload:
    """A report at the stored version predates whatever move has ended since.

    But that a workload is being replaced may be told from its successor, while its own version stays.
    """
    leaving = old.migrating or (old.move and state.moves[old.move].state == "running")
    migrating = report.migrating if old.lineage and leaving else old.migrating
    return replace(report, node=old.node, devices=old.devices, migrating=migrating)


def _succeed(state: State, room: Reservation, report: Workload, now: datetime) -> Facts:
    """Judge a report under a departed workload's name: it is late, from the successor, or unrelated."""
    (move,) = (move for move in state.active_moves() if move.holder == room.name)
    if report.uid is not None and report.uid == room.uid:
        return
    if identity.are_namesakes(report, room) and identity.was_created_before(report, room, now):
        return
    if report.lineage == room.lineage:
        successor = with_devices(state, updated(None, report, now, state.revision + 1))
        yield succession.hand_over(state, move, successor)
    else:
        yield from moves.end(state, move, "failed", "something else took the workload's name", now)


def arriving(report: Workload, now: datetime) -> WorkloadRecord:
    """The record that a new workload would get, but for its revision."""
    return updated(None, report, now, 0)


def updated(old: WorkloadRecord | None, report: Workload, now: datetime, revision: int) -> WorkloadRecord:
    """The record that a report makes of the stored one."""
    if not report.node:
        report = unassigned(report)
    if old and (old.node == report.node if report.node else old.state in _UNSEEN):
        report = keeping(report, old)
    fields = identity.reported_fields(report, old)
    fields["reserved"], fields["held"] = grants.after_report(old, report)
    if report.runtime and report.node and not (old and old.node and old.started_at):
        fields["started_at"] = now
    if old and old.eviction and (report.node or old.state in _UNSEEN):
        fields |= {
            "ending": True,
            "eviction": replace(old.eviction, begun=old.eviction.begun or report.ending),
        }
    elif old and (old.eviction or old.overdue) and not (report.node and report.ending):
        overdue = old.overdue and bool(report.node) and not old.ending
        fields |= {
            "eviction": None,
            "overdue": overdue,
            "earlier_eviction": old.eviction or old.earlier_eviction,
        }
    if old is None:
        fields["state"] = "running" if report.node else "pending"
        return WorkloadRecord(**fields, arrival=revision, arrived_at=now)
    if report.node:
        fields["devices"] = report.devices or (old.devices if old.node == report.node else {})
        fields |= {"reason": None, "failed_on": (), "not_before": None, "placed_at": None}
        return replace(old, **fields, state="running")
    if old.state in _UNSEEN:
        waits_since = old.placed_at or (now if report.volume_claims else None)
        return replace(old, **fields | {"node": old.node, "devices": old.devices}, placed_at=waits_since)
    record = replace(old, **fields)
    if old.state != "running" and shape_of(record) == shape_of(old) and not record.foreign:
        return record
    return replace(record, state="pending", reason=None)


def why_misfit(state: State, placed: WorkloadRecord, report: Workload, now: datetime) -> str | None:
    """Why the node that a workload has would not do for it as it is now reported, if so."""
    reported = updated(placed, report, now, 0)
    assert placed.node is not None
    before, after = shape_of(placed), shape_of(reported)
    if before == after:
        return None
    node = state.nodes.get(placed.node)
    if node is None:
        return f"there is no node {placed.node}"
    recounted = any(before.charge.get(name, 0) != after.charge.get(name, 0) for name in node.devices)
    if recounted and not reported.device_claims:
        return "it needs other devices"
    return admit(state, Applicant("placement", reported), node.name).refusal or None


def remove(state: State, removal: identity.Identity, now: datetime) -> Facts:
    """Forget a workload, with its explanation, moves and metrics. Room that awaits its successor stays.

    A victim's explanation stays for a while too, since it says who took its place.
    """
    name = removal.name
    old = state.workloads.get(name)
    if old is None or not identity.removes(removal, old):
        yield from identity.keep_tombstone(state, "workload", now, removal)
        return
    if isinstance(removal, WorkloadRemoval):
        yield from placements.reject(state, old, removal, now)
    move = state.moves[old.move] if old.move else None
    awaited = move and move.state == "running" and old.lineage and not move.successor
    if move and move.successor:
        yield from moves.end(state, move, "failed", f"its successor {name} was removed", now)
    elif move and not awaited:
        yield from moves.end(state, move, "cancelled", "the workload was removed", now)
    yield from identity.forget("metrics", state.metrics_by_owner.of(("workload", name)))
    changes = Changes(
        workloads={name: None},
        reservations={} if awaited else ended(state, name),
        explanations={name: None} if name in state.explanations and not old.eviction else {},
        moves={} if awaited else dict.fromkeys(sorted(state.moves_by_workload.of(name))),
        tombstones=identity.tombstone_for(state, "workload", now, old, removal),
    )
    yield WorkloadRemoved(workload=name, changes=changes)
