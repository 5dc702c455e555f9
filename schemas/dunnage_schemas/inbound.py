"""The events that platforms, operators and other systems publish to a fleet's inbox."""

from datetime import datetime
from typing import Annotated, Any, Literal, cast

from msgspec import Meta, Raw, defstruct, field
from msgspec.structs import force_setattr

from dunnage_schemas.base import Integer, Name, Positive, Ratio, Schema, Text, with_zone
from dunnage_schemas.codec import encode
from dunnage_schemas.kinds import KINDS, ObjectKind
from dunnage_schemas.model import Metric, Pool, PoolSize, Workload
from dunnage_schemas.policy import Policy, PolicyExtension
from dunnage_schemas.quantities import Duration, Resources
from dunnage_schemas.records import Outcome

# This is in bytes. A `sync.listed` or `sync.finished`, which lists names, is bounded only by the server.
MAX_EVENT = 256 * 1024
# A batch has at most so many events. The ledger remembers as many refusals, so all of a batch's can be told.
MAX_BATCH = 1000
# A survey names at most so many machines. Any others count as launches until their turn comes.
MAX_UNJOINED = 256


class Removal(Schema, frozen=True, kw_only=True):
    name: Name
    uid: Name | None = None
    version: Integer | None = None


class NodeRemoval(Removal, frozen=True, kw_only=True):
    """A node is gone."""


class WorkloadRemoval(Removal, frozen=True, kw_only=True):
    """A workload is gone. With `rejectedBy`, it ended because that node would not start it."""

    rejected_by: Name | None = None
    reason: Text | None = None


class PoolRemoval(Removal, frozen=True, kw_only=True):
    """A pool is no longer to be scaled. Its nodes stay."""


class VolumeRemoval(Removal, frozen=True, kw_only=True):
    """A volume is gone, or a claim has taken it for good."""


class QuotaRemoval(Removal, frozen=True, kw_only=True):
    """A quota is gone, so its projects have no limit and no guarantee."""


class BudgetRemoval(Removal, frozen=True, kw_only=True):
    """A budget is gone."""


class ReservationRemoval(Removal, frozen=True, kw_only=True):
    """A capacity reservation is gone. The workloads in its slots stay."""


class SyncStart(Schema, frozen=True, kw_only=True):
    """Pauses decisions until the `sync.finished` with this `id`, or `timeout`. Repeat it to renew it."""

    id: Text = ""
    timeout: Duration = Duration(minutes=5)


class Listing(Schema, frozen=True, kw_only=True):
    """Where it lists the live names of a kind, older objects of that kind are removed."""

    id: Text = ""
    nodes: frozenset[str] | None = None
    workloads: frozenset[str] | None = None
    volumes: frozenset[str] | None = None
    quotas: frozenset[str] | None = None
    budgets: frozenset[str] | None = None
    reservations: frozenset[str] | None = None
    version: Integer | None = None
    # What the versions are counted by, such as one cluster. When it changes, old versions protect nothing.
    origin: Text | None = None
    # Its sender vouches for it, so what it lacks is removed however much that is.
    confirmed: bool = False


class SyncListing(Listing, frozen=True, kw_only=True):
    """Part of an open sync's listing: the live names from `start` up to, but not including, `stop`."""

    start: str = ""
    stop: str | None = None


class SyncFinish(Listing, frozen=True, kw_only=True):
    """Ends a sync. Where it lists the live names of a kind, older objects of that kind are removed."""


class PlacementRequest(Workload, frozen=True, kw_only=True):
    """Asks for room for a workload. Unlike an observation it is judged, and `node` only limits the choice."""


class PlacementFailure(Schema, frozen=True, kw_only=True):
    """The platform could not start a placed workload.

    With the `revision` of the `workload.placed` fact, or its `node`, a repeat spares a newer placement.
    """

    workload: Name
    reason: Text = "no reason given"
    node: Name | None = None
    revision: Integer | None = None


class GrantConfirmation(Schema, frozen=True, kw_only=True):
    """A workload has this much, and no earlier grant can still take effect. It settles only that grant."""

    workload: Name
    reserved: Resources
    uid: Name | None = None


class PoolConfirmation(Schema, frozen=True, kw_only=True):
    """The size that a pool's provider now aims for. It is `pool.observed` without the pool's settings."""

    pool: Name
    size: PoolSize


class PoolFailure(Schema, frozen=True, kw_only=True):
    """The provider could not remove these `nodes`. Without them, it is the pool's launches that failed."""

    pool: Name
    reason: Text = "no reason given"
    nodes: tuple[Name, ...] = ()


class PoolSurvey(Schema, frozen=True, kw_only=True):
    """What a provider that knows its machines has read of a pool, starting at the log's `revision`."""

    pool: Name
    revision: Integer = 0
    # These go with `settings`: what its template rests on, and why an unjoined machine may have a node.
    settings: Pool | None = None
    basis: Text | None = None
    doubt: Text | None = None
    # These go with `size`: its machines that have no node, oldest first.
    size: PoolSize | None = None
    unjoined: Annotated[tuple[Name, ...], Meta(max_length=MAX_UNJOINED)] = ()
    # The provider has done what it can about the last resize, so `size` stands whatever the target was.
    settles: bool = False
    # Why the launches that have no machine will get none.
    failure: Text | None = None

    def __post_init__(self) -> None:
        if self.settings and self.settings.name != self.pool:
            raise ValueError("its settings are those of another pool")


class PoolDelay(Schema, frozen=True, kw_only=True):
    """The provider has trouble with a pool, which is not grown `until` then. What was asked still stands."""

    pool: Name
    reason: Text
    until: datetime | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "until", with_zone(self.until))


class NodeMatch(Schema, frozen=True, kw_only=True):
    """A pool provider has found that a node is this `machine`, and is in this `pool` or in none."""

    node: Name
    uid: Name | None = None
    machine: Name | None = None
    pool: Name | None = None

    def __post_init__(self) -> None:
        if self.pool and not self.machine:
            raise ValueError("a node in a pool needs its machine")


class RatiosApplied(Schema, frozen=True, kw_only=True):
    """The platform has these of a node's ratios now. Those under `changed` had to be written."""

    node: Name
    ratios: dict[Name, Ratio]
    changed: tuple[Name, ...] = ()


class MoveRequest(Schema, frozen=True, kw_only=True):
    """Move a workload, to the best node unless `to` names one."""

    workload: Name
    to: Name | None = None


class MoveStart(Schema, frozen=True, kw_only=True):
    """The platform is about to start a planned move. The log answers `move.started` or `move.finished`."""

    id: Name


class MovePreparation(Schema, frozen=True, kw_only=True):
    """The platform has not begun a running move. It will once the move holds this `bookmark`."""

    id: Name
    bookmark: Text


class MoveFinish(Schema, frozen=True, kw_only=True):
    """The platform has seen a move to its end."""

    id: Name
    outcome: Outcome
    reason: Text | None = None


class CancelRequest(Schema, frozen=True, kw_only=True):
    """Cancel a workload's move, if it has not started."""

    workload: Name


class DrainRequest(Schema, frozen=True, kw_only=True):
    """Close a node and move its workloads away. With `cold`, those that are stopped leave too."""

    node: Name
    # Further nodes. They are all closed together, so that no workload moves from one to another.
    also: tuple[Name, ...] = ()
    cold: bool = False
    reason: Text | None = None
    # These workloads of the nodes are ended, and not moved.
    evict: tuple[Name, ...] = ()


class CordonRequest(Schema, frozen=True, kw_only=True):
    """Close a node to new workloads, and leave those that it has. `undrain.requested` opens it again."""

    node: Name
    also: tuple[Name, ...] = ()
    reason: Text | None = None


class UndrainRequest(Schema, frozen=True, kw_only=True):
    """Open a drained or cordoned node again."""

    node: Name


class MaintenanceRequest(Schema, frozen=True, kw_only=True):
    """Maintain in waves the nodes whose label `key` has this `value`. A repeat goes on from where that is."""

    key: Name
    value: Text
    # What a repeat leaves out stays as it was. At first, a wave has one node and stopped workloads stay.
    at_once: Positive | None = None
    cold: bool | None = None

    @property
    def selection(self) -> str:
        return f"{self.key}={self.value}"


class MaintenanceReport(Schema, frozen=True, kw_only=True):
    """The operator has finished with a node, or leaves it out of the maintenance."""

    node: Name
    outcome: Literal["done", "skipped"]


class MaintenanceEnd(Schema, frozen=True, kw_only=True):
    """End the maintenance and forget its progress. The nodes that are with the operator stay drained."""


class PauseRequest(Schema, frozen=True, kw_only=True):
    """Cancel planned moves, and start nothing disruptive until `resume.requested`."""


class ResumeRequest(Schema, frozen=True, kw_only=True):
    """End a pause."""


class RemovalConfirmation(Schema, frozen=True, kw_only=True):
    """The workloads and nodes whose removal is held are really gone."""


def _plain_removal(kind: ObjectKind) -> type[Schema]:
    """Makes the removal event of a kind that has no class for it above."""
    name, about = f"{kind.report.__name__}Removal", {"__doc__": f"The {kind.name} is gone."}
    return cast(
        type[Schema], defstruct(name, [], bases=(Removal,), module=__name__, namespace=about, frozen=True)
    )


INBOUND: dict[str, type[Schema]] = {
    **{f"{kind.name}.observed": kind.report for kind in KINDS},
    "node.removed": NodeRemoval,
    "node.matched": NodeMatch,
    "workload.requested": PlacementRequest,
    "workload.removed": WorkloadRemoval,
    "sync.started": SyncStart,
    "sync.listed": SyncListing,
    "sync.finished": SyncFinish,
    "metric.observed": Metric,
    "policy.changed": Policy,
    "policy.extended": PolicyExtension,
    "pool.sized": PoolConfirmation,
    "pool.surveyed": PoolSurvey,
    "pool.delayed": PoolDelay,
    "pool.failed": PoolFailure,
    "pool.removed": PoolRemoval,
    "volume.removed": VolumeRemoval,
    "quota.removed": QuotaRemoval,
    "budget.removed": BudgetRemoval,
    "reservation.removed": ReservationRemoval,
    "placement.failed": PlacementFailure,
    "grant.confirmed": GrantConfirmation,
    "overcommit.applied": RatiosApplied,
    "move.requested": MoveRequest,
    "move.started": MoveStart,
    "move.prepared": MovePreparation,
    "move.finished": MoveFinish,
    "cancel.requested": CancelRequest,
    "cordon.requested": CordonRequest,
    "drain.requested": DrainRequest,
    "undrain.requested": UndrainRequest,
    "maintenance.requested": MaintenanceRequest,
    "maintenance.reported": MaintenanceReport,
    "maintenance.ended": MaintenanceEnd,
    "pause.requested": PauseRequest,
    "resume.requested": ResumeRequest,
    "removals.confirmed": RemovalConfirmation,
}
INBOUND |= {
    f"{kind.name}.removed": _plain_removal(kind) for kind in KINDS if f"{kind.name}.removed" not in INBOUND
}
TYPE_OF = {data: event_type for event_type, data in INBOUND.items()}


class InboundEvent(Schema, frozen=True, kw_only=True):
    """A CloudEvent in structured JSON. With both `source` and `id`, a repeat is applied once."""

    type: Name
    data: Raw = Raw()
    # The same JSON in Base64, which is how SDKs write data that they were given as bytes.
    data_base64: bytes | None = field(name="data_base64", default=None)
    source: Text | None = None
    id: Name | None = None
    time: datetime | None = None
    # The W3C trace context. One that is malformed is ignored.
    traceparent: Any = None


def encode_event(data: Schema) -> bytes:
    return encode({"type": TYPE_OF[type(data)], "data": data})
