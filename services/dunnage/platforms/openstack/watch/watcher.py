"""Follows a cloud.

One loop reads what has changed and reports it, so reports are in order. A resync surveys the cloud beside
that loop, and its picture replaces the old one only once it has caught up. A round that fails reports
nothing, so the fleet keeps what it has and in time goes stale.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from functools import partial

from dunnage.platforms.openstack.base.cloud_state import Picture
from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.client.cloud import Cloud
from dunnage.platforms.openstack.client.notifications import Topic, listen
from dunnage.platforms.openstack.translate.hypervisors import Descriptions
from dunnage.platforms.openstack.translate.reports import Reports
from dunnage.platforms.openstack.watch.survey import catch_up, survey
from dunnage.runtime.base.tasks import end, supervise, wait
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.listing import HEARTBEAT
from dunnage.runtime.fleet.ports import Events, Objects
from dunnage_schemas.fleetfile import FleetFile

# However many notifications come, a round is followed by a rest as long as itself, and at least this.
_REST_SECONDS = 0.2
_SETTLING_SECONDS = 1.0
# How many rounds pass before a survey that failed or had a gap is made again.
_ROUNDS_TO_RETRY = 6


class CloudWatcher:
    def __init__(self, settings: OpenStackSettings, clusters: Mapping[str, Objects]) -> None:
        self._settings, self._clusters, self._cloud = settings, clusters, Cloud(settings)
        self._interval = settings.interval.total_seconds()
        # It outlives a watch, so that trouble with NATS does not have the cloud surveyed again and again.
        self._picture: Picture | None = None
        self._surveying: asyncio.Task[Picture] | None = None
        # When the next survey and the next reading of the hosts are due, by the loop's clock.
        self._survey_at = self._hosts_at = 0.0
        self._prompted = asyncio.Event()
        self._trouble: str | None = None

    async def watch(self) -> AsyncIterator[Events]:
        clock, reports, described = (
            asyncio.get_running_loop().time,
            Reports(self._settings, with_objects=bool(self._clusters)),
            Descriptions(self._clusters),
        )
        sources = [partial(listen, broker, self._prompt) for broker in self._settings.notifications]
        sources += [partial(described.follow, name, self._prompted.set) for name in self._clusters]
        listeners = [asyncio.create_task(supervise("a source of changes", source)) for source in sources]
        self._hosts_at = 0.0
        try:
            while True:
                self._prompted.clear()
                began = clock()
                try:
                    picture = await self._read(reports)
                except CloudError as error:
                    self._report(str(error))
                    await asyncio.sleep(self._interval)
                    continue
                # Without its objects, a host that is kept for some projects would look open to all.
                if awaited := described.awaited:
                    self._report(f"the Hypervisor objects of {', '.join(awaited)} have not been listed yet")
                else:
                    self._report(picture.gap)
                    yield [*await asyncio.to_thread(reports.changes, picture, described.by_host()), HEARTBEAT]
                await asyncio.sleep(max(_REST_SECONDS, min(clock() - began, self._interval)))
                due = self._hosts_at - clock()
                await wait(self._prompted, min(due, _SETTLING_SECONDS) if reports.unsettled else due)
        finally:
            surveying, self._surveying = self._surveying, None
            await end(*listeners, *filter(None, [surveying]))

    async def _read(self, reports: Reports) -> Picture:
        clock = asyncio.get_running_loop().time
        retry_at = clock() + _ROUNDS_TO_RETRY * self._interval
        if self._picture is None:
            self._picture = await self._survey()
        elif self._surveying is None:
            if clock() >= self._survey_at and self._picture.gap is None:
                self._surveying = asyncio.create_task(self._survey())
        elif self._surveying.done():
            surveyed, self._surveying = self._surveying, None
            try:
                await catch_up(self._cloud, fresh := surveyed.result())
                self._picture = fresh
                reports.repeat()
            except CloudError as error:
                log.warning("a resync failed, so it removes nothing", cause=str(error))
                self._survey_at = min(self._survey_at, retry_at)
        if not self._picture.whole:
            self._survey_at = min(self._survey_at, retry_at)
        if hosts := clock() >= self._hosts_at:
            self._hosts_at = clock() + self._interval
        await catch_up(self._cloud, self._picture, hosts=hosts)
        return self._picture

    async def _survey(self) -> Picture:
        clock = asyncio.get_running_loop().time
        try:
            return await survey(self._cloud, self._picture)
        finally:
            self._survey_at = clock() + self._settings.resync.total_seconds()

    def _prompt(self, topic: Topic) -> None:
        if topic == "hosts":
            self._hosts_at = 0.0
        self._prompted.set()

    def _report(self, trouble: str | None) -> None:
        if trouble != self._trouble:
            if trouble:
                log.warning("the cloud cannot be read in full", cause=trouble)
            else:
                log.info("the cloud can be read again")
        self._trouble = trouble


async def read_cloud(settings: OpenStackSettings) -> tuple[FleetFile, str | None]:
    """The cloud's nodes and workloads as they are now, and why some may be missing."""
    cloud, reports = Cloud(settings), Reports(settings)
    await catch_up(cloud, picture := await survey(cloud))
    reports.changes(picture, {})
    nodes, workloads = sorted(reports.nodes.items()), sorted(reports.workloads.items())
    fleet = FleetFile(nodes=tuple(one for _, one in nodes), workloads=tuple(one for _, one in workloads))
    return fleet, picture.gap
