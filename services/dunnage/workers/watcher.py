"""The watcher: publishes to the inbox what the platform reports."""

import asyncio
from collections.abc import Mapping
from functools import partial
from math import inf
from time import monotonic

from msgspec import DecodeError

from dunnage.runtime.app.application import Worker
from dunnage.runtime.base.tasks import OUTAGES, Interrupted, supervise, task_group
from dunnage.runtime.base.telemetry import WATCHED, WATCHED_AT
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.fleet.damage import stop_when_damaged
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import Lease
from dunnage.runtime.fleet.ports import FleetLink, Watcher
from dunnage_schemas.inbound import SyncFinish, SyncStart

# A platform that gave a wrong listing has this long to recover before it is asked to confirm it.
_LIST_AGAIN_SECONDS = 300.0
_LOOK_SECONDS = 1.0


async def run(context: FleetContext) -> None:
    fleet, platform = context.fleet, context.fleet.platform
    context.ready = lambda: True
    if not platform.needs_watcher:
        return
    async with context.lease() as lease:
        feeds = {f"feed-{number}": feed for number, feed in enumerate(platform.feeds, 1)}
        sources = {"platform": platform.watcher, **feeds} if platform.watcher else feeds
        watches = [partial(_watch, fleet, lease, name, watcher) for name, watcher in sources.items()]
        if platform.surveyor:
            watches.append(partial(platform.surveyor.survey, FleetLink(fleet)))
        async with task_group(*(supervise("a watch", watch) for watch in watches)):
            # After a recovery the platform has to be listed again.
            await stop_when_damaged(fleet)


async def _watch(fleet: Fleet, lease: Lease, source: str, watcher: Watcher) -> None:
    """Publish one source's events, for as long as the lease is held."""
    # The inbox sequence at which this watch ended each sync that it does not have open now.
    finished: dict[str, int] = {}
    published = WATCHED.labels(fleet.name, source)
    checks = [_interrupt_to_list_again(fleet, finished)] if watcher is fleet.platform.watcher else []
    async with task_group(*checks):
        async for events in watcher.watch():
            await lease.confirm()
            # The ledger may open a sync before `publish` returns, and it must not look like a stray one.
            for event in events:
                if isinstance(event, SyncStart):
                    finished.pop(event.id, None)
            for event, sequence in zip(events, await fleet.inbox.publish(events), strict=True):
                if isinstance(event, SyncStart):
                    finished.pop(event.id, None)
                elif isinstance(event, SyncFinish):
                    finished[event.id] = sequence
            if events:
                published.inc(len(events))
                WATCHED_AT.labels(fleet.name, source).set_to_current_time()


async def _interrupt_to_list_again(fleet: Fleet, finished: Mapping[str, int]) -> None:
    """Interrupt the watch when the fleet needs a listing, since a new watch begins with one.

    The fleet needs one if a brake has held removals for a while, or if a sync that this watch has finished is
    open again. That happens when a watcher that lost its lease still gets the start of its listing through.
    Nobody would finish that sync, so nothing would be decided until it lapsed.
    """
    braked_since: dict[int, float] = {}
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        try:
            judged, status = await fleet.snapshot.inbox_position(), await fleet.snapshot.status()
        except (*OUTAGES, DecodeError):
            continue
        if any(finished.get(sync, inf) <= judged for sync in status.syncs):
            raise Interrupted("another watcher has left a sync open, so the platform is listed again")
        revisions = (brake.revision for brake in status.brakes.values())
        braked_since = {revision: braked_since.get(revision, monotonic()) for revision in revisions}
        if any(monotonic() - since >= _LIST_AGAIN_SECONDS for since in braked_since.values()):
            raise Interrupted("removals are held, so the platform is listed again")


WORKER = Worker(run, mirrored=lambda platform: platform.surveyor)
