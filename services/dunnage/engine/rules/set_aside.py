"""Gives a workload its part of the room that is set aside: its project's slots, and its standby nodes."""

from typing import TypeVar

from msgspec.structs import replace

from dunnage.engine.model.shape import shape_of
from dunnage.engine.rules import cover, failover, slots
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.scoring.slot_room import slot_on
from dunnage.engine.state import State
from dunnage_schemas.quantities import NOTHING
from dunnage_schemas.records import Standby, WorkloadRecord
from dunnage_schemas.reservations import Reservation

T = TypeVar("T", WorkloadRecord, Reservation)


def with_slot(state: State, occupant: T) -> T:
    """The record of a workload that starts, or of its reservation, with the slot that it takes."""
    if occupant.project not in state.accounts.slots.sizes or occupant.node is None or occupant.daemon:
        return occupant
    with without_workload(state, occupant.name):
        return replace(occupant, slot=slot_on(state.columns, shape_of(occupant), occupant.node))


def with_standby(state: State, occupant: T, found: tuple[Standby, ...] | None = None) -> T:
    """The record with the standbys that it can have on its node, unless admission has `found` those."""
    if found is None:
        found = ()
        if occupant.node in state.nodes and cover.keys_for(state, occupant):
            hints = cover.standbys_of(state, occupant.name)
            with without_workload(state, occupant.name):
                found = cover.find(state, occupant, occupant.node, hints)
    return occupant if found == occupant.standby else replace(occupant, standby=found)


def without(workload: WorkloadRecord) -> WorkloadRecord:
    return replace(workload, slot=None, standby=()) if workload.slot or workload.standby else workload


def after_report(state: State, old: WorkloadRecord | None, record: WorkloadRecord) -> WorkloadRecord:
    """An observed workload keeps what it or its hold had, as far as that still suits it."""
    if record.node is None or record.state == "expected":
        return without(record)
    if not (record.slot or record.standby or state.accounts.slots.sizes or state.policy.failover):
        return record
    before = state.reservation("hold", record.name) or old
    is_in_place = bool(before and before.node == record.node)
    slot = before.slot if before and before.project == record.project else None
    if not (slot or is_in_place or (old and old.state == "running")):
        slot = slots.joined_by(state, record, has_waited=old is not None)
    is_alike = bool(before and is_in_place and not record.ending and _needs(before) == _needs(record))
    record = replace(record, slot=slot, standby=before.standby if before and is_alike else ())
    if not is_alike:
        failover.note_arrival(state, record)
    return record


def _needs(occupant: WorkloadRecord | Reservation) -> tuple[object, ...]:
    """All that decides where a workload can restart but its size, since the review sees to amounts."""
    shape = cover.restart_shape(occupant)._replace(charge=NOTHING, shared=(), migratable=False)
    ties = occupant.group, occupant.gang, occupant.spread, occupant.peer_affinity
    return occupant.devices, shape, ties
