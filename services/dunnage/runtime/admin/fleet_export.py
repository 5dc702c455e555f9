"""Turns a fleet's state back into a fleet file, which holds what was reported and not what was decided."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import asdict, replace

from dunnage.engine.model.claims import unassigned
from dunnage.engine.rules.slots import start_of
from dunnage.engine.state import State
from dunnage.runtime.admin.views import by_key
from dunnage_schemas.base import Schema, as_reported
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.kinds import KINDS
from dunnage_schemas.model import CapacityReservation, Metric, Node, Pool, Workload
from dunnage_schemas.quantities import Moment
from dunnage_schemas.records import CapacityReservationRecord, NodeRecord, PoolRecord, WorkloadRecord


def exported(state: State) -> FleetFile:
    """A workload in the file has `reserved` all that it may hold. Holds are left out."""
    return exporter(state)()


def exporter(state: State) -> Callable[[], FleetFile]:
    """Takes the state as it is now, and leaves the long part to a function that any thread may call."""
    tables = {kind.plural: dict(state.tables[kind.table]) for kind in KINDS}
    tables["metrics"] = dict(state.metrics)
    policy = state.policy if state.tables["policy"] else None

    def export() -> FleetFile:
        tables["workloads"] |= _dated(tables["workloads"].values(), tables["reservations"].values())
        sections: dict[str, Any] = {
            section: tuple(_REPORTS.get(section, list)(by_key(table))) for section, table in tables.items()
        }
        return FleetFile(**sections, policy=policy)

    return export


def _dated(
    workloads: Iterable[WorkloadRecord], reservations: Iterable[CapacityReservationRecord]
) -> dict[str, WorkloadRecord]:
    """The workloads that get a `createdAt`, without which they would count in a later reservation."""
    last_start = {each.project: start_of(each) for each in sorted(reservations, key=start_of)}
    return {
        each.name: replace(each, created_at=each.arrived_at)
        for each in workloads
        if each.project in last_start and not (each.created_at or each.slot)
        if each.arrived_at < last_start[each.project]
    }


def _nodes(records: list[NodeRecord]) -> Iterable[Node]:
    for node in records:
        if not node.removing:
            drained = node.drain is not None and node.drain.by == "operator"
            fields = asdict(as_reported(node, Node))
            fields.update(cordoned=node.cordoned or drained, keep=node.keep or drained)
            del fields["shows"]
            yield Node(**fields)


def _workloads(records: list[WorkloadRecord]) -> Iterable[Workload]:
    for workload in sorted(records, key=lambda record: record.arrival):
        if workload.state == "expected" and workload.seen:
            yield replace(unassigned(as_reported(workload, Workload)), node=None)
        elif workload.state != "expected":
            migrating = workload.migrating or workload.move is not None
            reserved = workload.held or workload.reserved
            # A file cannot order an eviction, so a victim is `ending` only if its platform says so.
            ending = workload.eviction.begun if workload.eviction else workload.ending
            yield replace(
                as_reported(workload, Workload), migrating=migrating, reserved=reserved, ending=ending
            )


def _pools(records: list[PoolRecord]) -> Iterable[Pool]:
    return (replace(as_reported(pool, Pool), size=None) for pool in records)


def _reservations(records: list[CapacityReservationRecord]) -> Iterable[CapacityReservation]:
    """Each gets its start, which tells the workloads that count in it from those that ran before."""
    for record in records:
        is_void = record.until and record.until <= record.since
        start = record.start or (None if is_void else Moment.parse(record.since))
        yield replace(as_reported(record, CapacityReservation), start=start)


# The records of any other section are exported as they are.
_REPORTS: dict[str, Callable[[list[Any]], Iterable[Schema]]] = {
    "nodes": _nodes,
    "workloads": _workloads,
    "pools": _pools,
    "reservations": _reservations,
    "metrics": lambda records: (as_reported(record, Metric) for record in records),
}
