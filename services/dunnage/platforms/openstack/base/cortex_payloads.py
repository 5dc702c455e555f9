"""The parts of Cortex's `Reservation` and `CommittedResource` objects that Dunnage reads."""

from typing import Any

from msgspec import Struct

from dunnage_schemas.base import Name
from dunnage_schemas.quantities import NOTHING, Moment, Resources


class _Part(Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class Metadata(_Part, frozen=True, kw_only=True):
    name: Name
    creation_timestamp: Moment


class Slot(Struct, frozen=True, rename={"project": "projectID", "commitment": "commitmentUUID"}):
    project: str = ""
    commitment: str = ""
    # Its keys are the ids of the servers that run in the slot.
    allocations: dict[str, Any] = {}


class ReservationSpec(_Part, frozen=True, kw_only=True):
    type: str = ""
    scheduling_domain: str = ""
    availability_zone: str = ""
    resources: Resources = NOTHING
    start_time: Moment | None = None
    end_time: Moment | None = None
    target_host: str = ""
    committed_resource_reservation: Slot = Slot()


class Cover(_Part, frozen=True, kw_only=True):
    # Its keys are the ids of the servers that may be evacuated into the room.
    allocations: dict[str, Any] = {}


class ReservationStatus(_Part, frozen=True, kw_only=True):
    host: str = ""
    failover_reservation: Cover = Cover()


class ReservationObject(_Part, frozen=True, kw_only=True):
    metadata: Metadata
    spec: ReservationSpec
    status: ReservationStatus = ReservationStatus()


class CommitmentSpec(Struct, frozen=True, rename={"uuid": "commitmentUUID", "end_time": "endTime"}):
    uuid: Name
    state: str
    end_time: Moment | None = None


class CommitmentObject(_Part, frozen=True, kw_only=True):
    metadata: Metadata
    spec: CommitmentSpec
