"""What Dunnage stores: a platform's report plus what was decided about it."""

from datetime import datetime
from typing import Literal

from msgspec import field

from dunnage_schemas.base import Devices, Schema
from dunnage_schemas.claims import Volume
from dunnage_schemas.maintenance import Maintenance
from dunnage_schemas.model import CapacityReservation, Mark, Metric, Node, Pool, Template, Workload
from dunnage_schemas.quantities import NOTHING, Duration, Resources

Outcome = Literal["succeeded", "failed", "cancelled"]
# A workload moves while it runs, or while it is stopped, or it is started anew because its node has died.
Method = Literal["live", "cold", "restart"]
Kind = Literal["workloads", "nodes"]
Drainer = Literal["operator", "descheduler", "autoscaler"]
# The cause of the restarts that Dunnage plans by itself.
DEAD_NODE = "dead-node"


class Drain(Schema, frozen=True, kw_only=True):
    """Why a node is closed to new workloads and, unless they are to stay, is being emptied."""

    by: Drainer
    reason: str
    # A failed move that was planned up to this revision makes no workload of the node wait.
    retries_after: int = 0
    # Its stopped workloads leave too, by cold moves.
    cold: bool = False
    # An operator has only cordoned the node, so its workloads stay.
    stays: bool = False


class RatioWrites(Schema, frozen=True, kw_only=True):
    """How often in a row the platform had to be given one ratio, and when last."""

    ratio: float
    count: int
    at: datetime


class Rejection(Schema, frozen=True, kw_only=True):
    """A node would not start a workload that was placed on it."""

    workload: str
    reason: str
    at: datetime
    # The fact that logged it.
    revision: int
    # How many tries of the workload's owner had then been rejected in a row, on any node.
    streak: int = 1


class Replacement(Schema, frozen=True, kw_only=True):
    """A cheaper node of `pool` was asked for `at` some time, to take a node's workloads."""

    pool: str
    at: datetime
    # The new node, once it is usable.
    node: str | None = None
    # How many such nodes of that pool had been asked for in vain before.
    failures: int = 0


class Party(Schema, frozen=True, kw_only=True):
    """Names the workloads for which one node of a pool is being bought. A lower number is served first."""

    pool: str
    number: int
    # The node's place among its pool's `domains`.
    domain: int = 0


class Specimen(Schema, frozen=True, kw_only=True):
    """A real node as a model of its pool's next one."""

    offer: Template
    # When the node was last seen. Its daemons are forgotten after a while.
    at: datetime | None = None
    max_request: Resources = NOTHING
    daemons: tuple[Workload, ...] = ()


class Misfit(Schema, frozen=True, kw_only=True):
    """A node was bought for a workload and could not take it. `workload` has only what it asks of a node."""

    workload: Workload
    node: str
    why: str
    at: datetime


class NodeRecord(Node, frozen=True, kw_only=True):
    # The revision of the last observation that changed it.
    seen: int = 0
    # For exactly the resources whose ratio Dunnage sets: the ratio from before its first write.
    overcommit_before: dict[str, float] = {}
    # Only with `writable_ratios`: what is yet to be written to the platform, and what has been.
    overcommit_due: dict[str, float] = {}
    overcommit_writes: dict[str, RatioWrites] = {}
    marks: dict[str, Mark] = {}
    drain: Drain | None = None
    # Which of a pool provider's machines it is. Once that is known, only the provider changes its `pool`.
    machine: str | None = None
    # Its pool has been told to remove it. Such a node always has a drain.
    removing: bool = False
    # When it was asked for, until it first becomes usable or its time for that is over.
    joining_since: datetime | None = None
    # When a node that was bought first became usable.
    usable_at: datetime | None = None
    # When it was asked for, from then until it has held a workload or has stayed usable for a while.
    on_trial_since: datetime | None = None
    # Why it did not become usable in time, for as long as it still is not.
    unusable: str | None = None
    # The last attempt to replace it. It stays after a failure, so that the purchase is not repeated.
    replacement: Replacement | None = None
    # When its removal last failed, or an operator kept it from being emptied.
    spared_at: datetime | None = None
    # Its last rejection of each owner, for a while. An owner is a lineage, or else a workload's name.
    rejections: dict[str, Rejection] = {}

    @property
    def is_emptying(self) -> bool:
        return self.drain is not None and not self.drain.stays

    @property
    def own_ratios(self) -> dict[str, float]:
        """The ratios that it would have without Dunnage, less those of 1."""
        ratios = self.overcommit | self.overcommit_before
        return {name: ratio for name, ratio in ratios.items() if ratio != 1}


class Eviction(Schema, frozen=True, kw_only=True):
    """A workload is to be ended. `taker` gets its room, and there is none if its own gang has failed."""

    taker: str | None = field(name="for", default=None)
    reason: str
    # The fact that ordered it, and its time.
    revision: int
    at: datetime
    # The platform has reported the workload as `ending`.
    begun: bool = False


class Standby(Schema, frozen=True, kw_only=True):
    """The node on which a protected workload restarts if the `domain` of a topology `key` fails."""

    key: str
    # It is empty for the nodes that lack the label, which count as one domain.
    domain: str
    node: str
    # The devices of which it has a share. A whole one is kept for each, since shares do not add up.
    whole: tuple[str, ...] = ()


class WorkloadRecord(Workload, frozen=True, kw_only=True):
    # `node` is set exactly when this is `placed` (by Dunnage, not yet seen there), `running` or `expected`.
    # Another scheduler is about to place an `expected` workload. Its hold is charged, and its record is not.
    # Only the facts that a log keeps from format 1 have `departed`, and no state holds such a record.
    state: Literal["pending", "unschedulable", "placed", "running", "expected", "departed"]
    # The revision and time at which it was first seen. The revision tells it from an older one of its name.
    arrival: int
    arrived_at: datetime
    # The revision of the last observation that changed it.
    seen: int = 0
    # Why it has no node.
    reason: str | None = None
    # Set exactly while a grant is unconfirmed: the most that the platform may have given it.
    held: Resources | None = None
    # Where its last few placements failed, oldest first, and when it may be placed again.
    failed_on: tuple[str, ...] = ()
    not_before: datetime | None = None
    # When it was placed, for as long as it is `placed`. Only one that waits for volumes has this.
    placed_at: datetime | None = None
    # Set exactly while a move is planned or running. A successor takes the move over.
    move: str | None = None
    # When it got its node. Only one with a `runtime` has this.
    started_at: datetime | None = None
    # It stays until the workload is removed or reported without a node, and until then it is `ending`.
    eviction: Eviction | None = None
    # The last one that was carried out, so that a victim which waits again can be told who took its place.
    earlier_eviction: Eviction | None = None
    # It did not end when it was expected to. Nobody counts on its room, and other victims are preferred.
    overdue: bool = False
    # How often room that was being freed for it has not come.
    setbacks: int = 0
    # The capacity reservation in whose slots it counts.
    slot: str | None = None
    # At most one for each failover key. While it moves, its move's reservation has them instead.
    standby: tuple[Standby, ...] = ()


class CapacityReservationRecord(CapacityReservation, frozen=True, kw_only=True):
    # When it was first reported, which is its start unless it names one.
    since: datetime
    # The terms that were last met in full. They stay in force while a change to them cannot be met.
    met: CapacityReservation | None = None
    # What each slot takes, with a share of a device rounded up to an even part of one.
    size: Resources = NOTHING
    # How many slots each node has. They are fewer than `met` says only after room was lost.
    nodes: dict[str, int] = {}
    # Why it has fewer slots than it asks for, while it is in force.
    reason: str | None = None


class PoolRecord(Pool, frozen=True, kw_only=True):
    # The size last asked of the provider, until the provider reports that size.
    target: int | None = None
    # One entry for each node that is asked for and has not registered: when it was asked for.
    launches: tuple[datetime, ...] = ()
    # The provider has said that those launches will not come.
    launches_failed: bool = False
    grew_at: datetime | None = None
    # What its newest node had of the template, if that was not all.
    delivered: Template | None = None
    # The node that last became usable, and when one last passed its trial.
    newest: str | None = None
    started_at: datetime | None = None
    # When its template changed, until a node of the new kind has started. Its members may be of another size.
    changed_at: datetime | None = None
    # A member as it was when it was the last to leave, or could not take what it was bought for.
    specimen: Specimen | None = None
    misfits: tuple[Misfit, ...] = ()
    # The divisible storage that a member had to itself when it started or left, one volume for each class.
    storage: tuple[Volume, ...] = ()
    # Failures since a node last joined.
    failures: int = 0
    # How many of those left a machine that was paid for and never usable, and when the last was.
    broken: int = 0
    broken_at: datetime | None = None
    back_off_until: datetime | None = None
    error: str | None = None
    # The revision that last set `target` or adopted a size. What was read before it is out of date.
    sized: int = 0
    # The rest is for a pool whose provider sends surveys.
    surveyed: bool = False
    # Launches asked for and given up since its size last stood. Any further difference is someone else's.
    added: int = 0
    abandoned: int = 0
    # Machines with no node, and since when. They are not among `launches`, and only the first are awaited.
    unjoined: dict[str, datetime] = {}
    given_up: dict[str, datetime] = {}
    basis: str | None = None
    doubt: str | None = None


class MetricRecord(Metric, frozen=True, kw_only=True):
    """The newest sample. Only those of the metric that the policy balances have anything more."""

    # The values of the last few samples before it, newest first.
    earlier: tuple[float, ...] = ()
    # Since when every sample of a node has been above the mark.
    above_since: datetime | None = None


class Filtered(Schema, frozen=True, kw_only=True):
    """How many nodes a filter removed, of those that earlier filters had left."""

    filter: str
    removed: int


class Miss(Schema, frozen=True, kw_only=True):
    """The refused node that came closest. `short` is what it lacks, if room was the only obstacle."""

    node: str
    filter: str
    short: Resources = NOTHING


class Ranked(Schema, frozen=True, kw_only=True):
    """A node's total, and each weigher's part of it."""

    node: str
    score: float
    scores: dict[str, float] = {}


class Explanation(Schema, frozen=True, kw_only=True):
    """Why a workload got its node, or none."""

    workload: str
    reason: str
    pipeline: str
    nodes: int
    filters: tuple[Filtered, ...] = ()
    winner: Ranked | None = None
    runner_up: Ranked | None = None
    nearest_miss: Miss | None = None
    # The fact that logged it.
    revision: int = 0
    at: datetime | None = None


class Move(Schema, frozen=True, kw_only=True):
    """A workload's way from one node to another. Both are charged until it ends."""

    id: str
    workload: str
    source: str = field(name="from")
    to: str
    state: Literal["planned", "running", "succeeded", "failed", "cancelled"]
    reason: str
    # A detector's name, or `operator`, `drain`, `scale-down` or `dead-node`.
    cause: str
    planned_at: datetime
    method: Method = "live"
    devices: Devices = {}
    # The workload that is to take the room that this one leaves.
    makes_room_for: str | None = None
    # The rest of the affinity group that it leads, until they all share a node again.
    companions: tuple[str, ...] = ()
    explanation: Explanation | None = None
    overrun: bool = False
    finished_at: datetime | None = None
    # Why it failed or was cancelled.
    detail: str | None = None
    # The workload that replaces the moved one, and when the latter was removed, if that came first.
    successor: str | None = None
    left_at: datetime | None = None
    # The workload whose history this is part of, if that has passed to a later one.
    heir: str | None = None
    # What the platform had logged, before it began, so as to tell this move from earlier ones.
    bookmark: str | None = None
    # The old workload is ended only once its successor is ready, and is put back if the move fails.
    starts_first: bool = False
    # The workload was ready, so the move has succeeded only once its successor is.
    awaits_ready: bool = False

    @property
    def holder(self) -> str:
        """The name of the workload that has an unfinished move, or has a finished one in its history."""
        return self.heir or self.workload


class Sync(Schema, frozen=True, kw_only=True):
    """An open sync bracket: the revision that opened it, and when it is given up."""

    revision: int
    deadline: datetime


class Peak(Schema, frozen=True, kw_only=True):
    """How many workloads or nodes a fleet had of late, less those that were expected to go."""

    count: int
    at: datetime


class Brake(Schema, frozen=True, kw_only=True):
    """Removals of one kind are in doubt, and no pool shrinks."""

    reason: str
    # When it came on. Only a listing that began later, or has a higher version, can confirm anything.
    revision: int
    version: int | None = None
    # When named removals stand unless they have been contradicted. Those of a listing never do by themselves.
    until: datetime | None = None


class HeldRemoval(Schema, frozen=True, kw_only=True):
    """A removal that waits to be confirmed."""

    kind: Kind
    name: str
    uid: str | None = None
    version: int | None = None
    # The fact that held it.
    revision: int
    # An event named the object. Otherwise a listing lacked it.
    named: bool = False


class Resizes(Schema, frozen=True, kw_only=True):
    """What the pools have been asked to add and to remove `since` a time at which the fleet had `nodes`."""

    since: datetime
    nodes: int
    added: int = 0
    removed: int = 0


class Status(Schema, frozen=True, kw_only=True):
    """The one record about the fleet as a whole."""

    # Which inbox stream the facts' positions refer to.
    inbox: str = ""
    # False until the platform's watcher has finished its first listing.
    synced: bool = True
    syncs: dict[str, Sync] = {}
    stale_after: Duration | None = None
    stale: bool = False
    paused: bool = False
    # Digests of the policy and pools last taken from the settings, so that a restart undoes no `apply`.
    seeds: dict[str, str] = {}
    # What the platform's last listing said that its versions are counted by.
    origin: str | None = None
    peaks: dict[Kind, Peak] = {}
    brakes: dict[Kind, Brake] = {}
    resizes: Resizes | None = None
    maintenance: Maintenance | None = None


class Tombstone(Schema, frozen=True, kw_only=True):
    """The last version of each removed holder of one name, by uid. An unknown uid is the empty string."""

    versions: dict[str, int | None]
    at: datetime
