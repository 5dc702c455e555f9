"""Keeps each reservation in step with its taker, and ends it once the taker has no more use for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, is_moving_away
from dunnage.engine.model.claims import claims_of, keeping, unassigned
from dunnage.engine.model.shape import NO_SLOT, shape_of
from dunnage.engine.state import State
from dunnage.engine.usage.assignment import assigned
from dunnage.engine.usage.devices import is_assigned
from dunnage.engine.usage.gangs import gang_of
from dunnage_schemas.facts import Changes
from dunnage_schemas.model import CapacityReservation, Workload
from dunnage_schemas.policy import Headroom
from dunnage_schemas.quantities import NOTHING, Resources
from dunnage_schemas.records import Move, NodeRecord, WorkloadRecord
from dunnage_schemas.reservations import Occupant, Purpose, Reservation

T = TypeVar("T", WorkloadRecord, Reservation)


def reserve(taker: Occupant, purpose: Purpose, node: str | None, **more: Any) -> Reservation:
    """A reservation of as much room as `taker` has or may have. It has no devices unless they are given."""
    bare = unassigned(taker)
    fields: dict[str, Any] = {name: getattr(bare, name) for name in Workload.__struct_fields__}
    fields.update(node=node, reserved=taker.held or taker.reserved, migrating=False, ending=False)
    fields.update(more)
    return Reservation(**fields, purpose=purpose)


def slot_of(headroom: Headroom, name: str) -> Reservation:
    return Reservation(
        name=name,
        purpose="headroom",
        requests=headroom.requests,
        selector=headroom.selector,
        traits=headroom.traits,
        tolerations=headroom.tolerations,
    )


def wanted_slot(terms: CapacityReservation, size: Resources, name: str) -> Reservation:
    return Reservation(
        name=name,
        purpose="slot",
        project=terms.project,
        slot=NO_SLOT,
        requests=size,
        selector=terms.selector,
        traits=terms.traits,
        tolerations=terms.tolerations,
    )


def destination_of(state: State, workload: str) -> str | None:
    """The node on which a move has reserved room for a workload, if any."""
    reservation = state.reservation("move", workload)
    return reservation.node if reservation else None


def needs_room(state: State, workload: str) -> bool:
    """Whether no room is on its way to a waiting workload. Room that the queue keeps may never come."""
    if workload not in state.reservations_by_taker:
        return True
    rooms = (state.reservations[key] for key in state.reservations_by_taker[workload])
    return all(room.is_for_queue for room in rooms)


def departed(state: State, name: str) -> Reservation | None:
    """The room of a moving workload that has been removed, which waits for the workload's successor."""
    return None if name in state.workloads else state.reservation("move", name)


def is_blocked_successor(workload: WorkloadRecord) -> bool:
    """Whether a successor's needs may be incomplete, so that its room stays as its predecessor needed it."""
    return bool(workload.blocked and workload.move and workload.node is None)


def holder_of(state: State, move: Move) -> Occupant:
    """The workload that has an unfinished move, or its reservation if the workload has departed."""
    return departed(state, move.holder) or state.workloads[move.holder]


def changes_for(state: State, workload: WorkloadRecord, **more: Any) -> Changes:
    """The changes that store a workload's record, and renew or end its reservations to match."""
    reservations: dict[str, Reservation | None] = {}
    for old in _own(state, workload.name):
        if old.purpose == "move" and is_blocked_successor(workload):
            continue
        devices = workload.devices if old.purpose == "hold" else old.devices
        renewed = reserve(workload, old.purpose, old.node, devices=devices, until=old.until, party=old.party)
        renewed = keeping(replace(renewed, freeing=old.freeing, slot=old.slot, standby=old.standby), old)
        reservations[old.key] = with_devices(state, renewed) if _awaits(workload, old, renewed) else None
    return Changes(workloads={workload.name: workload}, reservations=reservations, **more)


def _awaits(workload: WorkloadRecord, reservation: Reservation, renewed: Reservation) -> bool:
    """Whether a workload is still to take a reservation. A placement consumes it, on whichever node."""
    if reservation.purpose == "move":
        return is_moving_away(workload) or (workload.move is not None and workload.state == "pending")
    if reservation.purpose == "companion":
        return workload.state == "running" and workload.node != reservation.node
    if reservation.freeing and reservation.freeing.cause == "nomination":
        return workload.node is None and workload.nominated == reservation.node
    if reservation.purpose == "freed":
        return workload.node is None and not workload.blocked and charge(renewed) == charge(reservation)
    if reservation.purpose == "purchase":
        return workload.node is None and shape_of(renewed) == shape_of(reservation)
    return reservation.purpose == "hold" and workload.state == "expected"


def ended(state: State, taker: str) -> dict[str, Reservation | None]:
    """The changes that end a workload's reservations."""
    return dict.fromkeys(reservation.key for reservation in _own(state, taker))


def _own(state: State, taker: str) -> list[Reservation]:
    """A second hold is left out. It describes what the workload will become, and ends by rules of its own."""
    if taker not in state.reservations_by_taker:
        return []
    reservations = (state.reservations[key] for key in sorted(state.reservations_by_taker[taker]))
    return [reservation for reservation in reservations if reservation.purpose != "second-hold"]


@contextmanager
def without_workload(state: State, name: str) -> Iterator[None]:
    """Free a workload's room and reservations for a moment, so that it does not stand in its own way.

    A running workload's own volumes stay in use, since they last until after it has been given new ones.
    """
    stored = state.workloads.get(name)
    if not ((stored and stored.node) or name in state.reservations_by_taker):
        yield
        return
    with state.speculation():
        state.change(Changes(workloads={name: None}, reservations=ended(state, name)))
        if stored and stored.state == "running" and stored.volume_claims:
            own = tuple(claim for claim in stored.volume_claims if claim.own and claim.volume)
            kept = Reservation(
                name=name, purpose="hold", node=stored.node, requests=NOTHING, volume_claims=own
            )
            state.put("reservations", kept.key, kept if own else None)
        yield


@contextmanager
def backfilling(state: State, workload: Occupant, now: datetime) -> Iterator[None]:
    """Free for a moment the room that is kept for later than a workload will end. Other changes stay."""
    kept = (state.reservations[key] for key in state.reservations_by_purpose.of("freed"))
    lent = [room for room in kept if _outlasts(room, workload, now)] if workload.runtime else []
    for room in lent:
        state.put("reservations", room.key, None)
    try:
        yield
    finally:
        for room in lent:
            state.put("reservations", room.key, room)


def _outlasts(room: Reservation, workload: Occupant, now: datetime) -> bool:
    expected = room.freeing and room.freeing.expected_at
    is_own = room.name == workload.name or (room.gang and gang_of(room) == gang_of(workload))
    return bool(expected and workload.runtime and not is_own and workload.runtime <= expected - now)


def with_devices(state: State, occupant: T, changing: NodeRecord | None = None) -> T:
    """The record with the devices and volumes that it needs. `changing` stands in for its stored node."""
    if occupant.node is None:
        return occupant
    node = changing or state.nodes.get(occupant.node)
    if not claims_of(occupant) and is_assigned(node, charge(occupant), occupant.devices):
        return occupant
    with state.speculation():
        if isinstance(occupant, Reservation):
            state.put("reservations", occupant.key, None)
        else:
            state.change(Changes(workloads={occupant.name: None}, reservations=ended(state, occupant.name)))
        return assigned(state.accounts, node, occupant)
