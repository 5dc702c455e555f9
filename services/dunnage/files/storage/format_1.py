"""Turns records of format 1 into those of format 2.

Format 1 kept reserved room in the workloads' records: a move's `target`, a `hold`, and the records of
`departed` workloads and of second holds. Format 2 has the table `reservations` for all of these.
"""

from collections.abc import Mapping
from datetime import datetime

from msgspec import DecodeError, Struct
from msgspec.structs import replace

from dunnage.engine.rules.holds import second_name
from dunnage.engine.rules.reservations import reserve
from dunnage_schemas.base import Devices
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.quantities import NOTHING, Resources
from dunnage_schemas.records import WorkloadRecord
from dunnage_schemas.reservations import Origin, Reservation, reservation_key


class _Hold(Struct):
    until: datetime
    # A second hold names its workload here, with the node and the requests that the workload had.
    beside: str | None = None
    source: str | None = None
    requests: Resources = NOTHING


class _Room(Struct, rename="camel"):
    """The fields that format 2 has moved out of a workload's record."""

    target: str | None = None
    target_devices: Devices = {}
    hold: _Hold | None = None


def upgraded(records: Mapping[tuple[str, str], bytes]) -> dict[tuple[str, str], bytes]:
    """Records are JSON by table and key, and an empty one deletes.

    Each workload's record says all about its reservations, so the result deletes those that it lacks. That
    is why this must never be applied to records of format 2.
    """
    result = dict(records)
    for (table, name), record in records.items():
        if table != "workloads":
            continue
        for key in (reservation_key("move", name), reservation_key("hold", name)):
            result["reservations", key] = b""
        if name != (taker := name.removesuffix(second_name(""))):
            result["reservations", reservation_key("second-hold", taker)] = b""
        try:
            room = decode(record, _Room) if record else _Room()
            if room.target or room.hold:
                workload, reservation = _split(record, room)
                result[table, name] = encode(workload) if workload else b""
                result["reservations", reservation.key] = encode(reservation)
        except DecodeError:
            # The record stays as it is, and whoever decodes it says that it is damaged.
            continue
    return result


def _split(record: bytes, room: _Room) -> tuple[WorkloadRecord | None, Reservation]:
    workload = decode(record, WorkloadRecord)
    if (hold := room.hold) is None:
        destination = reserve(workload, "move", room.target, devices=room.target_devices)
        return None if workload.state == "departed" else workload, destination
    kept = reserve(workload, "hold", workload.node, devices=workload.devices, until=hold.until)
    if hold.beside:
        origin = Origin(node=hold.source, requests=hold.requests)
        return None, replace(kept, name=hold.beside, purpose="second-hold", origin=origin)
    return workload, kept
