"""The watcher: polls a cloud, sooner when a notification comes, and reports what has changed.

One loop reads the changes and reports them, so reports are in order. A resync lists the whole cloud beside
that loop, and its state replaces the old one only once it has caught up. A round that fails reports nothing,
so the fleet keeps what it has and in time goes stale.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from time import monotonic

from dunnage.platforms.openstack.base.cloud_state import CloudState
from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.client.cloud import Cloud
from dunnage.platforms.openstack.client.notifications import Topic, listen
from dunnage.platforms.openstack.translate.hypervisors import HypervisorCache
from dunnage.platforms.openstack.translate.reports import Reporter
from dunnage.platforms.openstack.watch.cortex_objects import CortexCache
from dunnage.platforms.openstack.watch.listing import catch_up, list_cloud
from dunnage.runtime.base.tasks import end, supervise, wait
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.listing import HEARTBEAT
from dunnage.runtime.fleet.ports import Events, Objects
from dunnage_schemas.fleetfile import FleetFile

# However many notifications come, a round is followed by a rest as long as itself, and at least this.
_REST_SECONDS = 0.2
_SETTLING_SECONDS = 1.0
# A full listing that failed or had a gap is made again after this many rounds.
_ROUNDS_TO_RETRY = 6


class CloudWatcher:
    def __init__(
        self, settings: OpenStackSettings, clusters: Mapping[str, Objects], cortex_clusters: Sequence[Objects]
    ) -> None:
        """The first clusters have `Hypervisor` objects, and the others may have Cortex's reservations."""
        self._cortex_clusters = cortex_clusters
        self._settings, self._clusters, self._cloud = settings, clusters, Cloud(settings)
        self._interval = settings.interval.total_seconds()
        # The state outlives a watch, so that trouble with NATS does not have the cloud listed again and
        # again.
        self._state: CloudState | None = None
        self._listing: asyncio.Task[CloudState] | None = None
        # The next full listing and the next reading of the hosts are due at these times, by `monotonic`.
        self._list_at = self._hosts_at = 0.0
        self._changed = asyncio.Event()
        self._trouble: str | None = None

    async def watch(self) -> AsyncIterator[Events]:
        reporter = Reporter(self._settings, with_objects=bool(self._clusters))
        objects, cortex = (
            HypervisorCache(self._clusters),
            CortexCache(self._cortex_clusters, self._changed.set),
        )
        sources = cortex.followers()
        sources += [partial(listen, broker, self._on_notification) for broker in self._settings.notifications]
        sources += [partial(objects.follow, name, self._changed.set) for name in self._clusters]
        listeners = [asyncio.create_task(supervise("a source of changes", source)) for source in sources]
        self._hosts_at = 0.0
        try:
            # Or the first round would report servers as unprotected. A cluster that is away delays no more.
            await wait(cortex.listed, self._interval)
            while True:
                self._changed.clear()
                began = monotonic()
                try:
                    state = await self._read(reporter)
                except CloudError as error:
                    self._report(str(error))
                    await asyncio.sleep(self._interval)
                    continue
                # Without its objects, a host that is kept for some projects would look open to all.
                if awaited := objects.awaited:
                    self._report(f"the Hypervisor objects of {', '.join(awaited)} have not been listed yet")
                else:
                    self._report(state.gap)
                    read = state, objects.by_host(), cortex.objects()
                    yield [*await asyncio.to_thread(reporter.changes, *read), HEARTBEAT]
                await asyncio.sleep(max(_REST_SECONDS, min(monotonic() - began, self._interval)))
                due = self._hosts_at - monotonic()
                await wait(self._changed, min(due, _SETTLING_SECONDS) if reporter.unsettled else due)
        finally:
            listing, self._listing = self._listing, None
            await end(*listeners, *filter(None, [listing]))

    async def _read(self, reporter: Reporter) -> CloudState:
        retry_at = monotonic() + _ROUNDS_TO_RETRY * self._interval
        if self._state is None:
            self._state = await self._list()
        elif self._listing is None:
            if monotonic() >= self._list_at and self._state.gap is None:
                self._listing = asyncio.create_task(self._list())
        elif self._listing.done():
            finished, self._listing = self._listing, None
            try:
                await catch_up(self._cloud, fresh := finished.result())
                self._state = fresh
                reporter.repeat()
            except CloudError as error:
                log.warning("a resync failed, so it removes nothing", cause=str(error))
                self._list_at = min(self._list_at, retry_at)
        if not self._state.complete:
            self._list_at = min(self._list_at, retry_at)
        if hosts := monotonic() >= self._hosts_at:
            self._hosts_at = monotonic() + self._interval
        await catch_up(self._cloud, self._state, hosts=hosts)
        return self._state

    async def _list(self) -> CloudState:
        try:
            return await list_cloud(self._cloud, self._state)
        finally:
            self._list_at = monotonic() + self._settings.resync.total_seconds()

    def _on_notification(self, topic: Topic) -> None:
        if topic == "hosts":
            self._hosts_at = 0.0
        self._changed.set()

    def _report(self, trouble: str | None) -> None:
        if trouble != self._trouble:
            if trouble:
                log.warning("the cloud cannot be read in full", cause=trouble)
            else:
                log.info("the cloud can be read again")
        self._trouble = trouble


async def read_cloud(settings: OpenStackSettings) -> tuple[FleetFile, str | None]:
    """Return the cloud's nodes and workloads as they are now, and why some may be missing."""
    cloud, reporter = Cloud(settings), Reporter(settings)
    await catch_up(cloud, state := await list_cloud(cloud))
    reporter.changes(state, {})
    nodes = tuple(node for _, node in sorted(reporter.nodes.items()))
    workloads = tuple(workload for _, workload in sorted(reporter.workloads.items()))
    return FleetFile(nodes=nodes, workloads=workloads), state.gap
