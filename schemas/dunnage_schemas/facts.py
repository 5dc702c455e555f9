"""The events of a fleet's log: what was accepted, with the whole records that it changed."""

from datetime import datetime
from typing import ClassVar, Generic, TypeVar, cast

from msgspec import UNSET, UnsetType, defstruct, field

from dunnage_schemas.base import Devices, Schema
from dunnage_schemas.claims import DeviceClaim, Volume, VolumeClaim
from dunnage_schemas.kinds import KINDS, ObjectKind
from dunnage_schemas.maintenance import Stage, Turn
from dunnage_schemas.model import Budget, Mark, Quota
from dunnage_schemas.policy import Policy
from dunnage_schemas.proposals import Note
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import (
    CapacityReservationRecord,
    Drainer,
    Explanation,
    HeldRemoval,
    Method,
    MetricRecord,
    Move,
    NodeRecord,
    Outcome,
    PoolRecord,
    Status,
    Tombstone,
    WorkloadRecord,
)
from dunnage_schemas.reservations import Reservation

# The format in which this version stores everything. A new table or an optional field needs no new format.
FORMAT = 2
# The key of the `status` table's single record, and of the fleet's own policy. Other policies extend it.
CURRENT = "current"

T = TypeVar("T")


class Changes(Schema, frozen=True, kw_only=True):
    """New records by table and key. Null deletes one. A table has one name here, in Python and in Redis."""

    status: dict[str, Status | None] = {}
    policy: dict[str, Policy | None] = {}
    nodes: dict[str, NodeRecord | None] = {}
    workloads: dict[str, WorkloadRecord | None] = {}
    reservations: dict[str, Reservation | None] = {}
    explanations: dict[str, Explanation | None] = {}
    moves: dict[str, Move | None] = {}
    pools: dict[str, PoolRecord | None] = {}
    volumes: dict[str, Volume | None] = {}
    quotas: dict[str, Quota | None] = {}
    budgets: dict[str, Budget | None] = {}
    capacity_reservations: dict[str, CapacityReservationRecord | None] = field(
        name="capacity_reservations", default={}
    )
    metrics: dict[str, MetricRecord | None] = {}
    notes: dict[str, Note | None] = {}
    tombstones: dict[str, Tombstone | None] = {}
    # When an event with a source and id was applied.
    receipts: dict[str, datetime | None] = {}
    removals: dict[str, HeldRemoval | None] = {}
    turns: dict[str, Turn | None] = {}


TABLES: tuple[str, ...] = Changes.__struct_fields__


class Fact(Schema, frozen=True, kw_only=True):
    """The fields of every fact, which are all that folding the log needs."""

    TYPE: ClassVar[str]

    revision: int = 0
    # The inbox sequence up to which every event is reflected in this and earlier facts.
    inbox: int = 0
    # Stored in the `explanations` table, under its workload.
    explanation: Explanation | None = None
    changes: Changes = Changes()


class Event(Schema, Generic[T], frozen=True, kw_only=True, omit_defaults=False):
    """A CloudEvent in structured JSON, as Dunnage publishes it."""

    specversion: str = "1.0"
    id: str
    source: str
    type: str
    # The workload, node, pool or other object that a fact is about.
    subject: str | UnsetType = UNSET
    time: datetime
    # The W3C trace context of the event that caused it, if that had one.
    traceparent: str | UnsetType = UNSET
    # This extension attribute gives the format of the records in `data`. Format 1 did not write it.
    dunnageformat: int = 1
    data: T


class _AboutNode(Fact, frozen=True, kw_only=True):
    node: str


class _AboutWorkload(Fact, frozen=True, kw_only=True):
    workload: str
    # On the facts that a platform carries out, if the workload has one.
    uid: str | None = None


class _AboutPool(Fact, frozen=True, kw_only=True):
    pool: str


class _AboutMove(_AboutWorkload, frozen=True, kw_only=True):
    id: str
    source: str = field(name="from")
    to: str
    state: str
    reason: str
    method: Method = "live"


class NodeUpdated(_AboutNode, frozen=True, kw_only=True):
    """A node appeared or changed."""

    TYPE = "node.updated"


class NodeRemoved(_AboutNode, frozen=True, kw_only=True):
    """A node is gone."""

    TYPE = "node.removed"


class NodeClosed(_AboutNode, frozen=True, kw_only=True):
    """A node takes nothing new and is being emptied."""

    TYPE = "node.closed"
    by: Drainer
    reason: str


class NodeReopened(_AboutNode, frozen=True, kw_only=True):
    """A closed node takes workloads again."""

    TYPE = "node.reopened"
    reason: str


class MaintenanceAdvanced(_AboutNode, frozen=True, kw_only=True):
    """A node has reached a stage of a rolling maintenance. One that is `out` is the operator's to work on."""

    TYPE = "maintenance.advanced"
    stage: Stage
    reason: str | None = None


class NodeMarked(_AboutNode, frozen=True, kw_only=True):
    """A node's assignments and pack-left states, in full, for the platform to write."""

    TYPE = "node.marked"
    marks: dict[str, Mark]


class NodeOvercommitted(_AboutNode, frozen=True, kw_only=True):
    """Overcommit ratios for the platform to write. Other resources are not to be touched."""

    TYPE = "node.overcommitted"
    ratios: dict[str, float]


class WorkloadUpdated(_AboutWorkload, frozen=True, kw_only=True):
    """A workload appeared or changed."""

    TYPE = "workload.updated"


class WorkloadRemoved(_AboutWorkload, frozen=True, kw_only=True):
    """A workload is gone."""

    TYPE = "workload.removed"


class WorkloadPlaced(_AboutWorkload, frozen=True, kw_only=True):
    """Room is reserved, and the platform is to start the workload on this node and these devices."""

    TYPE = "workload.placed"
    node: str
    devices: Devices
    reason: str
    # The workload's claims, each with what it got.
    volume_claims: tuple[VolumeClaim, ...] = ()
    device_claims: tuple[DeviceClaim, ...] = ()


class WorkloadUnschedulable(_AboutWorkload, frozen=True, kw_only=True):
    """No node fits. The workload is placed as soon as one does."""

    TYPE = "workload.unschedulable"
    reason: str


class WorkloadReleased(_AboutWorkload, frozen=True, kw_only=True):
    """A placement fell through, and the workload is pending again."""

    TYPE = "workload.released"
    node: str
    reason: str


class WorkloadEvicted(_AboutWorkload, frozen=True, kw_only=True):
    """The platform is to end the workload, and then report it as removed or as having no node."""

    TYPE = "workload.evicted"
    node: str
    taker: str | None = field(name="for", default=None)
    reason: str


class EvictionCancelled(_AboutWorkload, frozen=True, kw_only=True):
    """The platform has not begun to end a victim in time, and no longer needs to."""

    TYPE = "eviction.cancelled"


class RoomReserved(_AboutWorkload, frozen=True, kw_only=True):
    """Room that is being freed on this node is kept for a waiting workload. Nothing is to be done."""

    TYPE = "room.reserved"
    node: str
    reason: str


class RoomReleased(_AboutWorkload, frozen=True, kw_only=True):
    """Room that was being freed for a workload is no longer kept for it."""

    TYPE = "room.released"
    node: str
    reason: str


class PlanCommitted(Fact, frozen=True, kw_only=True):
    """Room is reserved for all of these workloads. Their own facts follow, and say what is to be done."""

    TYPE = "plan.committed"
    workloads: tuple[str, ...]
    reason: str


class HoldTaken(_AboutWorkload, frozen=True, kw_only=True):
    """Another scheduler was advised to take this node, and room is kept there. Nothing is to be done."""

    TYPE = "hold.taken"
    node: str
    until: datetime


class HoldReleased(_AboutWorkload, frozen=True, kw_only=True):
    """Room that was kept for a workload is free again."""

    TYPE = "hold.released"
    node: str
    reason: str


class OfferAnswered(_AboutWorkload, frozen=True, kw_only=True):
    """Another scheduler got an answer that holds nothing or, where `proposed` is true, would have got it."""

    TYPE = "offer.answered"
    proposed: bool
    decision: Explanation


class WorkloadGranted(_AboutWorkload, frozen=True, kw_only=True):
    """The platform is to resize the workload to `reserved`, and then report that amount."""

    TYPE = "workload.granted"
    node: str
    reserved: Resources


class MovePlanned(_AboutMove, frozen=True, kw_only=True):
    """The destination is reserved, and the platform is to carry the move out."""

    TYPE = "move.planned"
    devices: Devices
    # The platform is to end the workload only once its successor is ready, and to keep it if the move fails.
    starts_first: bool = False
    # The workload's claims, each with what is reserved for it on the destination.
    volume_claims: tuple[VolumeClaim, ...] = ()
    device_claims: tuple[DeviceClaim, ...] = ()


class MoveStarted(_AboutMove, frozen=True, kw_only=True):
    """The move passed its last check, and only the platform can end it now."""

    TYPE = "move.started"


class MovePrepared(_AboutMove, frozen=True, kw_only=True):
    """The move still holds, and the platform's bookmark for it is stored."""

    TYPE = "move.prepared"


class MoveAdvanced(_AboutMove, frozen=True, kw_only=True):
    """The moved workload is gone and its room waits, or its `successor` has taken that room over."""

    TYPE = "move.advanced"
    successor: str | None = None


class MoveFinished(_AboutMove, frozen=True, kw_only=True):
    """A move succeeded, failed or was cancelled, and one node is charged again."""

    TYPE = "move.finished"
    outcome: Outcome
    detail: str | None = None


class MoveOverran(_AboutMove, frozen=True, kw_only=True):
    """An alarm: the move has taken too long. Both nodes stay charged."""

    TYPE = "move.overran"


class PoolUpdated(_AboutPool, frozen=True, kw_only=True):
    """A pool appeared or changed."""

    TYPE = "pool.updated"


class PoolRemoved(_AboutPool, frozen=True, kw_only=True):
    """A pool is no longer scaled."""

    TYPE = "pool.removed"


class PoolResized(_AboutPool, frozen=True, kw_only=True):
    """The platform is to remove exactly the nodes in `remove`, and bring the pool's size to `target`."""

    TYPE = "pool.resized"
    target: int
    add: int
    remove: tuple[str, ...]
    reason: str


class ReservationUpdated(Fact, frozen=True, kw_only=True):
    """A capacity reservation appeared or changed, or its slots did."""

    TYPE = "reservation.updated"
    reservation: str


class ReservationRemoved(Fact, frozen=True, kw_only=True):
    """A capacity reservation is gone, and its unused room is free."""

    TYPE = "reservation.removed"
    reservation: str


class PolicyChanged(Fact, frozen=True, kw_only=True):
    """The fleet has a new policy."""

    TYPE = "policy.changed"


class MetricRecorded(Fact, frozen=True, kw_only=True):
    """A metric has a new value."""

    TYPE = "metric.recorded"


class StatusChanged(Fact, frozen=True, kw_only=True):
    """The fleet was configured, or a pause, a sync, a brake or staleness began or ended."""

    TYPE = "status.changed"
    reason: str


class RequestRefused(Fact, frozen=True, kw_only=True):
    """A well-formed request, such as `move.requested`, cannot be met."""

    TYPE = "request.refused"
    request: str
    name: str
    reason: str


class NoteRaised(Fact, frozen=True, kw_only=True):
    """A worker reports an obstacle or, where `proposed` is true, what it would do in `act` mode."""

    TYPE = "note.raised"
    worker: str
    text: str
    proposed: bool


class NoteCleared(Fact, frozen=True, kw_only=True):
    """A note no longer holds."""

    TYPE = "note.cleared"


class RecordsKept(Fact, frozen=True, kw_only=True):
    """Bookkeeping only: a tombstone or receipt was written, an event was rejected, or old records expired."""

    TYPE = "records.kept"


def _plain_fact(kind: ObjectKind, verb: str, meaning: str) -> type[Fact]:
    """Makes the fact `updated` or `removed` of a kind that has no class for it above."""
    fact = defstruct(
        f"{kind.report.__name__}{verb.title()}",
        [(kind.name, str)],
        bases=(Fact,),
        module=__name__,
        namespace={"TYPE": f"{kind.name}.{verb}", "__doc__": f"The {kind.name} {meaning}."},
        frozen=True,
        kw_only=True,
    )
    return cast(type[Fact], fact)


FACTS: dict[str, type[Fact]] = {
    fact.TYPE: fact
    for fact in list(globals().values())
    if isinstance(fact, type) and issubclass(fact, Fact) and hasattr(fact, "TYPE")
}
FACTS |= {
    f"{kind.name}.{verb}": _plain_fact(kind, verb, meaning)
    for kind in KINDS
    for verb, meaning in (("updated", "appeared or changed"), ("removed", "is gone"))
    if f"{kind.name}.{verb}" not in FACTS
}


class DeadLetter(Schema, frozen=True, kw_only=True):
    """A message that was not applied. Its body is in `message`, or in `messageBase64` if it is not text."""

    TYPE: ClassVar[str] = "event.rejected"

    reason: str
    subject: str
    sequence: int
    size: int
    message: str | None = None
    message_base64: bytes | None = None
    truncated: bool = False
    # It came from `apply` or a placement request, and not from the platform.
    asking: bool = False


class Error(Schema, frozen=True, kw_only=True):
    """The reply to a placement request that is bad, or that cannot be decided now."""

    TYPE: ClassVar[str] = "error"

    reason: str
    # Whether the same request may succeed later.
    retry: bool
