"""What a platform implements. Workers know platforms through these interfaces alone.

Every call may be repeated, by this or another replica, so each must be idempotent. A call returns the
events that it can already report, such as a failure; the rest is seen by a watcher.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dunnage.engine.state import State
from dunnage.runtime.fleet.cluster_guard import ClusterGuard
from dunnage_schemas.base import Schema
from dunnage_schemas.records import Move, NodeRecord, PoolRecord, WorkloadRecord

if TYPE_CHECKING:
    from dunnage.runtime.fleet.handles import Fleet

Events = Sequence[Schema]


class NotYet(Exception):
    """The platform has done nothing, but may allow the call later. A move is put off only so long."""


class Underway(Exception):
    """The platform is at work on the call, and is to be asked again soon how that went."""


class Watcher(Protocol):
    def watch(self) -> AsyncIterator[Events]:
        """Yield inbound events in batches: first everything that exists, and then what changes.

        A platform's own watcher puts the listing inside a sync. After an error it is called again.
        """


class Actuator(Protocol):
    async def place(self, workload: WorkloadRecord) -> Events:
        """Start a workload on its `node` and `devices`. It is called again at once if its claims change."""

    async def grant(self, workload: WorkloadRecord) -> Events:
        """Resize a workload to its `reserved`."""

    async def move(self, move: Move, workload: WorkloadRecord) -> Events:
        """Begin a move that has passed its last check.

        With `starts_first`, that is to have a successor started. The workload must go on running, and the
        watcher reports it as `migrating` and `detached_for` the move.
        """


class Replacer(Protocol):
    """Finishes or undoes the moves of workloads that are reported with `starts_first` or `overlaps`."""

    async def retire(self, move: Move, workload: WorkloadRecord) -> Events:
        """End a detached workload, whose successor is ready."""

    async def restore(self, workload: WorkloadRecord) -> Events:
        """Make a detached workload a replica again, and end the one that is then too many."""


class Evictor(Protocol):
    async def evict(self, victim: WorkloadRecord, taker: WorkloadRecord | None) -> Events:
        """End a workload that has an `eviction`, even if it is only placed. The watcher reports it as gone.

        `taker` gets its room. There is none if that has gone meanwhile, or if the victim's gang has failed.
        """


class Deallocator(Protocol):
    async def deallocate(self, workload: WorkloadRecord) -> Events:
        """Free the devices that a workload without a node has been given, unless others use them."""


class Marker(Protocol):
    """Shows decisions on a platform's objects, where its own users and controllers look."""

    async def mark(self, node: NodeRecord) -> Events:
        """Make a node show its `marks`, and whether it has a `drain`. The watcher reports that as `shows`."""

    async def explain(self, workload: WorkloadRecord, nominated: str | None) -> Events:
        """Show the `reason` why a workload waits, and the node where others are evicted for it, if any."""


class Recorder(Protocol):
    """Tells a platform's users what was done to their workloads, once the platform has reported it as done.

    `at` is when that report was logged. A call that raises `Interrupted` is repeated, and holds up the rest.
    """

    async def placed(self, workload: WorkloadRecord, revision: int, at: datetime) -> None:
        """Tell of the placement that was logged at `revision`."""

    async def evicted(self, victim: WorkloadRecord, taker: WorkloadRecord | None, at: datetime) -> None:
        """Tell of a victim's `eviction`. There is no `taker` if that has gone meanwhile."""


class RatioWriter(Protocol):
    """Writes overcommit ratios to a platform that holds them, and so reports `writable_ratios`."""

    async def write(self, node: NodeRecord) -> Events:
        """Give a node its `overcommit_due`, and report `overcommit.applied`."""


class ObjectKind(NamedTuple):
    group: str
    version: str
    plural: str


class Objects(Protocol):
    """Documents that live in another system, such as a cluster's custom objects that have no namespace."""

    def follow(self, kind: ObjectKind) -> AsyncIterator[list[dict[str, Any]]]:
        """Yield all objects of a kind, at first and after each change. Outages do not end it."""

    async def patch(self, kind: ObjectKind, name: str, changes: dict[str, Any]) -> None:
        """Apply a JSON merge patch. Raises `Interrupted` with the cause."""


class FleetLink:
    """Lets one part of a platform read what the other parts have reported. The workers hand it in."""

    def __init__(self, fleet: "Fleet") -> None:
        self._fleet = fleet

    async def read(self) -> State:
        """Return the state at the log's end, once it may be decided on. It is valid until the next await."""
        end = max(1, await self._fleet.log.last_revision())
        return await self.until(lambda state: state.revision >= end and not state.undecidable)

    async def until(self, test: Callable[[State], object]) -> State:
        """Return the first state for which `test` holds. The log may have gone on since."""
        return await self._fleet.mirror.until(test)

    async def report(self, events: Events) -> None:
        """Publish events, and wait until what came of them is logged."""
        if events:
            await self._fleet.ledger.judged(await self._fleet.inbox.publish(events))


class Listener(Protocol):
    async def serve(self, fleet: str, link: FleetLink) -> None:
        """Keep answering the calls that the platform itself makes. After an error it starts again."""


class Surveyor(Protocol):
    async def survey(self, link: FleetLink) -> None:
        """Keep reporting a provider's pools, and which nodes are in them. After an error it starts again."""


class PoolProvider(Protocol):
    async def resize(
        self, pool: PoolRecord, members: Sequence[str], remove: Sequence[str], link: FleetLink
    ) -> Events:
        """Remove exactly the nodes named, and bring the pool to `pool.target`.

        `members` are its other nodes. A lower target only calls off launches: it never picks a node to go.
        """


@dataclass(frozen=True, slots=True)
class Platform:
    """The interfaces that a platform implements. An `events` fleet has none, since it only publishes."""

    # With a watcher of its own, nothing is decided before the first sync.
    watcher: Watcher | None = None
    actuator: Actuator | None = None
    replacer: Replacer | None = None
    evictor: Evictor | None = None
    deallocator: Deallocator | None = None
    marker: Marker | None = None
    recorder: Recorder | None = None
    ratios: RatioWriter | None = None
    pools: PoolProvider | None = None
    surveyor: Surveyor | None = None
    listener: Listener | None = None
    # Further sources, such as a pool provider's or a metrics query's.
    feeds: tuple[Watcher, ...] = ()
    # A platform has this if it checks, before its calls, that they go to the fleet's own cluster.
    guard: ClusterGuard | None = None
    # These end the platform's connections when the process stops working for the fleet.
    closers: tuple[Callable[[], Awaitable[None]], ...] = ()

    @property
    def needs_watcher(self) -> bool:
        return bool(self.watcher or self.feeds or self.surveyor)

    @property
    def needs_actuator(self) -> bool:
        return bool(self.actuator or self.pools or self.marker)
