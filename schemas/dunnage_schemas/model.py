"""What a platform reports: nodes, workloads, pools, quotas, reservations, budgets and metrics."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import force_setattr

from dunnage_schemas.base import (
    Count,
    Devices,
    Integer,
    Name,
    Number,
    Positive,
    Ratio,
    Schema,
    Share,
    Text,
    with_zone,
)
from dunnage_schemas.claims import Device, DeviceClaim, VolumeClaim
from dunnage_schemas.constraints import NodeRule, PeerRule, Port, Spread
from dunnage_schemas.quantities import MAX_AMOUNT, NOTHING, Duration, Moment, Resources

PoolSize = Annotated[int, Meta(ge=0, le=10_000)]
Effect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
PackState = Literal["Use", "Avoid", "Deny"]
# For each label, its one allowed value or a list of them.
Selector = dict[str, str | tuple[str, ...]]
# As the value of a label in a pool's template, it stands for each node's own name.
OWN_NAME = "@name"
# A workload of this priority or more is system-critical: it may take guaranteed room, and is never reclaimed.
CRITICAL = 2_000_000_000
MAX_GANG = 1024


class Taint(Schema, frozen=True, kw_only=True, omit_defaults=False):
    """Keeps off a node the workloads that do not tolerate it."""

    key: Name
    value: str = ""
    effect: Effect = "NoSchedule"


class Toleration(Schema, frozen=True, kw_only=True):
    """Matches a taint. `Exists` matches any value, and with no key any taint; no effect means all."""

    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: Effect | None = None

    def __post_init__(self) -> None:
        if not self.key and self.operator == "Equal":
            raise ValueError("a toleration needs a key, unless its operator is Exists")


class Group(Schema, frozen=True, kw_only=True):
    """Workloads that stay together or apart. `maxPerNode` applies to anti-affinity."""

    name: Name
    policy: Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]
    max_per_node: Positive = 1


class Gang(Schema, frozen=True, kw_only=True):
    """Workloads of one project, of which `min` start together or none. With a key, they share one domain."""

    name: Name
    min: Annotated[int, Meta(ge=1, le=MAX_GANG)]
    topology_key: Name | None = None


class Mark(Schema, frozen=True, kw_only=True):
    """A node's place in one assignment group."""

    assignment: str | None = None
    taint_effect: Effect | None = None
    pack_left: PackState | None = None


class Showing(Schema, frozen=True, kw_only=True):
    """What a platform has written on a node for Dunnage: its marks, and that it is closed."""

    marks: dict[str, Mark] = {}
    # None where what is written contradicts itself.
    closed: bool | None = False


class Template(Schema, frozen=True, kw_only=True):
    """What a node offers."""

    capacity: Resources
    devices: dict[Name, Annotated[int, Meta(ge=0, le=1024)]] = {}
    # The devices that claims can choose from, by resource. Each one's number is its place in the list.
    inventory: dict[Name, tuple[Device, ...]] = {}
    labels: dict[str, str] = {}
    traits: tuple[str, ...] = ()
    taints: tuple[Taint, ...] = ()
    overcommit: dict[Name, Ratio] = {}

    def __post_init__(self) -> None:
        for resource in self.devices:
            if resource in self.capacity:
                raise ValueError(f"{resource} is under both capacity and devices; keep one")
            if resource in self.overcommit:
                raise ValueError(f"{resource} is a device, and devices cannot be overcommitted")


class Node(Template, frozen=True, kw_only=True):
    """A machine that runs workloads. With `keep`, it is never emptied or removed to save cost."""

    name: Name
    uid: Name | None = None
    version: Integer | None = None
    ready: bool = True
    # The platform vouches that nothing runs here, and that nothing will. Such a node is never ready.
    fenced: bool = False
    cordoned: bool = False
    pool: Name | None = None
    keep: bool = False
    # Why it has `keep`, in words that can follow "because".
    kept_because: Text | None = None
    # The most of a resource that any one workload may have here.
    max_request: Resources = NOTHING
    # Resources that are there to be used up, as devices are, and so have no watermark.
    no_watermark: tuple[Name, ...] = ()
    # What could not be read about it or its workloads. Its load is then unknown, so it takes nothing new.
    fault: Text | None = None
    shows: Showing = Showing()
    # What tells a pool provider which of its machines this is.
    provider_id: Text | None = None
    addresses: tuple[Text, ...] = ()
    annotations: dict[str, str] = {}
    # Set where the platform holds the ratios: those that Dunnage may write, which count once reported.
    writable_ratios: tuple[Name, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fenced:
            force_setattr(self, "ready", False)


class PastMove(Schema, frozen=True, kw_only=True):
    """A move that the platform has carried out, whoever asked for it."""

    source: Name = field(name="from")
    to: Name


class Workload(Schema, frozen=True, kw_only=True):
    """Something that runs on a node, or waits for one."""

    name: Name
    requests: Resources
    uid: Name | None = None
    version: Integer | None = None
    node: Name | None = None
    devices: Devices = {}
    volume_claims: tuple[VolumeClaim, ...] = ()
    device_claims: tuple[DeviceClaim, ...] = ()
    # Parts of `requests`, by name. A node is charged once for a part, however many of its workloads have it.
    shared: dict[Name, Resources] = {}
    reserved: Resources | None = None
    step: Resources = NOTHING
    overcommit: dict[Name, Ratio] = {}
    selector: Selector = {}
    traits: tuple[str, ...] = ()
    forbidden_traits: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    group: Group | None = None
    migratable: bool = False
    migrating: bool = False
    always_migrate: bool = False
    priority: Integer = 0
    # It may have workloads of lower priority evicted, and those that borrow what its quota is owed.
    preempts: bool = False
    # It may be evicted for another workload. A daemon never is.
    preemptible: bool = True
    # Room is kept for it to restart in, for each of the policy's `failover` keys.
    protected: bool = False
    gang: Gang | None = None
    # The longest that it will run, and the longest that it may take to shut down.
    runtime: Duration | None = None
    grace_period: Duration | None = None
    # The budgets that its eviction counts against.
    budgets: tuple[Name, ...] = ()
    # The node on which another scheduler is freeing room for it.
    nominated: Name | None = None
    created_at: datetime | None = None
    project: Name | None = None
    labels: dict[str, str] = {}
    project_labels: dict[str, str] = {}
    node_affinity: tuple[NodeRule, ...] = ()
    peer_affinity: tuple[PeerRule, ...] = ()
    spread: tuple[Spread, ...] = ()
    ports: tuple[Port, ...] = ()
    tolerates_cordon: bool = False
    # It may be placed on a node that is not ready, as what makes a node ready must be.
    tolerates_unready: bool = False
    # The filters of this pipeline apply to it too, if the policy has one of that name.
    pipeline: Name | None = None
    # A hard constraint that cannot be expressed here. While it is set, the workload is not placed or moved.
    blocked: Text | None = None
    # Why it is not migratable.
    pinned: Text | None = None
    # It is switched off and keeps its room. Unless it is `pinned`, an operator can have it moved cold.
    stopped: bool = False
    # Why it must not be restarted elsewhere when its node dies, such as that it would lose its disks.
    no_restart: Text | None = None
    # It has been brought to its node, and that can still be undone. A cold move lasts until it cannot.
    unconfirmed: bool = False
    # Another scheduler places and resizes it.
    foreign: bool = False
    # It belongs to its node: it is never moved, and a node with only such workloads is empty.
    daemon: bool = False
    # What a daemon shares with its copies on other nodes. An entry of `autoscaler.daemons` has this name.
    daemon_set: Name | None = None
    # It only holds room, so it does not count toward the watermark.
    ballast: bool = False
    # It is shutting down, and holds its room until it is removed.
    ending: bool = False
    # The platform moves it by starting another workload of this lineage, which takes the reserved room.
    lineage: Name | None = None
    # The workloads of one service are replicas of each other. They are spread, and moves keep them serving.
    service: Name | None = None
    # Whether it serves. This says nothing of a workload that has not been seen on a node.
    ready: bool = True
    # The platform can start its successor while it still runs.
    starts_first: bool = False
    # Its successor always runs beside it, and is ready once it has taken over, as a live migration's target.
    overlaps: bool = False
    # It is charged at least this, whatever it has reserved and whatever its overcommit.
    min_charge: Resources = NOTHING
    # Its owner accepts that it is down for a move, even if it is its service's only replica.
    interruptible: bool = False
    # Why Dunnage is not to move it of its own accord for now, such as a disruption budget that is used up.
    deferred: Text | None = None
    # The move for which the platform is starting its successor, for as long as that can be undone.
    detached_for: Name | None = None
    # Why the platform says that it is broken. A move that ends so has failed, wherever it ends.
    fault: Text | None = None
    # Its recent moves as the platform remembers them, oldest first.
    past_moves: tuple[PastMove, ...] = ()
    # What the platform knows of it that decides nothing, for people to read.
    details: dict[str, str | tuple[str, ...] | dict[str, str]] = {}

    def __post_init__(self) -> None:
        if self.created_at:
            force_setattr(self, "created_at", with_zone(self.created_at))
        for resource, ratio in self.overcommit.items():
            amount = max(self.requests.get(resource, 0), (self.reserved or NOTHING).get(resource, 0))
            if amount > MAX_AMOUNT * ratio:
                raise ValueError(f"{resource} is too large once it is divided by its overcommit")
        for claims in self.volume_claims, self.device_claims:
            if claims and len({claim.name for claim in claims}) < len(claims):
                raise ValueError("two of its claims have the same name")
        for resource, amount in self.step.items():
            if not amount:
                raise ValueError(f"the step for {resource} must be more than 0")


class Quota(Schema, frozen=True, kw_only=True):
    """What some projects are owed together, and the most that they may have."""

    name: Name
    projects: Annotated[tuple[Name, ...], Meta(min_length=1)]
    guaranteed: Resources = NOTHING
    max: Resources = NOTHING
    # Its part of what is idle, in proportion to the other quotas' weights.
    weight: Ratio = 1
    uid: Name | None = None
    version: Integer | None = None
    # The platform's object that it stands for. Only a quota that has one is removed by a listing.
    source: Name | None = None

    def __post_init__(self) -> None:
        for resource, amount in self.guaranteed.items():
            if amount > self.max.get(resource, amount):
                raise ValueError(f"more {resource} is guaranteed than its max allows")


class CapacityReservation(Schema, frozen=True, kw_only=True):
    """Room for one project: `count` slots of one size on real nodes, all of them or none."""

    name: Name
    project: Name
    requests: Resources
    count: Annotated[int, Meta(ge=1, le=10_000)] = 1
    selector: Selector = {}
    traits: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    start: Moment | None = field(name="from", default=None)
    until: Moment | None = None
    uid: Name | None = None
    version: Integer | None = None
    # The platform's object that it stands for. Only a reservation that has one is removed by a listing.
    source: Name | None = None

    def __post_init__(self) -> None:
        if not any(self.requests.values()):
            raise ValueError("a reservation must request something")
        if self.start and self.until and self.until <= self.start:
            raise ValueError(f"until ({self.until}) is not after from ({self.start})")


class Budget(Schema, frozen=True, kw_only=True):
    """How many of the workloads that name it can be evicted now without harm to their service."""

    name: Name
    allowed: Count
    uid: Name | None = None
    version: Integer | None = None


class Scaling(Schema, frozen=True, kw_only=True):
    """The autoscaler's timers. A pool's values win over the policy's, and those over the defaults."""

    unneeded_for: Duration | None = None
    use_below: Share | None = None
    delay_after_growth: Duration | None = None
    provision_timeout: Duration | None = None
    back_off: Duration | None = None
    max_back_off: Duration | None = None
    # Machines that never joined are kept when they are more than both this many and this share of the pool.
    many_missing: Count | None = None
    many_missing_share: Share | None = None


class Pool(Schema, frozen=True, kw_only=True):
    """Nodes of one kind that can be added and removed. `size` is the provider's own target."""

    name: Name
    template: Template
    max: Count
    # Set if the provider puts each new node in whichever of several domains has the fewest. Each entry is the
    # whole template of one domain, and `template` has only what they all share.
    domains: Annotated[tuple[Template, ...], Meta(max_length=16)] = ()
    min: PoolSize = 0
    cost: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    priority: Integer = 0
    size: PoolSize | None = None
    scaling: Scaling | None = None
    # The provider's names for its kind of machine and of GPU, for people to read.
    shape: Text | None = None
    gpu_type: Text | None = None
    # Why it cannot be resized for now.
    fault: Text | None = None
    uid: Name | None = None
    version: Integer | None = None

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")


class Metric(Schema, frozen=True, kw_only=True):
    """A measurement of one node, workload or project. `at` defaults to the time of its event."""

    name: Name
    value: Number
    node: Name | None = None
    workload: Name | None = None
    project: Name | None = None
    at: datetime | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "at", with_zone(self.at))
        if not (self.node or self.workload or self.project):
            raise ValueError("a metric needs a node, a workload or a project")
