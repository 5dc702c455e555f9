"""Translates Cortex's objects into capacity reservations, and into the servers that are protected.

Cortex has one `Reservation` for each slot. The slots of one commitment that have the same size become one
capacity reservation, which Dunnage lays out by itself on hosts like those that Cortex chose.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.base.cortex_payloads import CommitmentObject, ReservationObject
from dunnage.platforms.openstack.translate.layouts import LAYOUT
from dunnage_schemas.model import CapacityReservation, Node, Selector, Workload
from dunnage_schemas.quantities import Moment, Resources, format_amount

_COMMITTED, _FAILOVER = "CommittedResourceReservation", "FailoverReservation"
# In any other state a commitment holds no room, even if Cortex has yet to delete its slots.
_HOLDING = ("pending", "guaranteed", "confirmed")
_MOST_SLOTS = 10_000


class CortexObjects(NamedTuple):
    reservations: Sequence[ReservationObject] = ()
    commitments: Sequence[CommitmentObject] = ()
    # Whether every cluster has been listed, so that an object which is not here does not exist.
    complete: bool = True


class _Terms(NamedTuple):
    """What the slots of one capacity reservation have in common."""

    source: str
    project: str
    zone: str
    size: Resources
    until: Moment | None


def covered_servers(objects: CortexObjects) -> set[str]:
    """The ids of the servers for which Cortex keeps failover room."""
    covers = (
        each.status.failover_reservation for each in objects.reservations if each.spec.type == _FAILOVER
    )
    return {server for cover in covers for server in cover.allocations}


def reservations_of(
    objects: CortexObjects, nodes: Mapping[str, Node], servers: Mapping[str, Workload]
) -> dict[str, CapacityReservation]:
    grouped: dict[_Terms, list[ReservationObject]] = {}
    for terms, slot in _slots(objects):
        grouped.setdefault(terms, []).append(slot)
    found: dict[str, CapacityReservation] = {}
    for terms, slots in grouped.items():
        start = min(time for slot in slots for time in _beginnings(slot, servers))
        if terms.until and terms.until <= start:
            continue
        size = "-".join(str(format_amount(*amount)) for amount in sorted(terms.size.items()))
        name = f"cortex/{terms.source.partition('/')[2]:.253}/{size:.100}"
        # While Cortex changes a commitment, its slots of one size may differ in their other terms.
        name += f"/{len(found)}" if name in found else ""
        found[name] = CapacityReservation(
            name=name,
            project=terms.project,
            requests=terms.size,
            count=min(len(slots), _MOST_SLOTS),
            selector=_selector(terms.zone, [nodes[host] for host in map(_host, slots) if host in nodes]),
            start=Moment.fromtimestamp(start.timestamp(), start.tzinfo),
            until=terms.until,
            source=terms.source,
        )
    return found


def _slots(objects: CortexObjects) -> Iterator[tuple[_Terms, ReservationObject]]:
    """Yield the slots that hold room. One for which Cortex has found no host holds none."""
    commitments = {each.spec.uuid: each for each in objects.commitments}
    for slot in sorted(objects.reservations, key=lambda each: each.metadata.name):
        spec, owner = slot.spec, slot.spec.committed_resource_reservation
        if spec.type != _COMMITTED or spec.scheduling_domain not in ("", "nova"):
            continue
        source, until = f"Reservation/{slot.metadata.name}", spec.end_time
        if commitment := commitments.get(owner.commitment):
            if commitment.spec.state not in _HOLDING:
                continue
            source, until = f"CommittedResource/{commitment.metadata.name}", commitment.spec.end_time
        if owner.project and _host(slot) and any(spec.resources.values()):
            yield _Terms(source, owner.project, spec.availability_zone, spec.resources, until), slot


def _host(slot: ReservationObject) -> str:
    return slot.spec.target_host or slot.status.host


def _beginnings(slot: ReservationObject, servers: Mapping[str, Workload]) -> Iterator[datetime]:
    """Cortex keeps a slot's room from its creation, and may put a server in it that is older.

    The reservation has to begin no later than such a server, or room would be kept for that a second time.
    """
    yield slot.metadata.creation_timestamp
    users = (servers.get(server) for server in slot.spec.committed_resource_reservation.allocations)
    yield from filter(None, (slot.spec.start_time, *(user.created_at for user in users if user)))


def _selector(zone: str, chosen: Sequence[Node]) -> Selector:
    """The objects do not say which traits their flavors need or forbid, but Cortex's hosts suit those."""
    selector: Selector = {keys.ZONE: zone} if zone else {}
    for label in (keys.HYPERVISOR_TYPE, LAYOUT):
        if values := {node.labels[label] for node in chosen if label in node.labels}:
            selector[label] = tuple(sorted(values))
    return selector
