"""The watcher: publishes to the inbox what the platform reports."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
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
from dunnage.runtime.fleet.link import Link
from dunnage.runtime.fleet.ports import Watcher
from dunnage_schemas.inbound import SyncFinish, SyncStart

# A platform that gave a wrong listing has this long to recover before it is asked to confirm it.
_LIST_AGAIN_SECONDS = 300.0
_LOOK_SECONDS = 1.0


async def run(context: FleetContext) -> None:
    platform = context.fleet.platform
    context.ready = lambda: True

    if not (platform.watcher or platform.feeds or platform.surveyor):
        return
    async with context.lease() as lease:

        async def relay(source: str, watcher: Watcher, finished: dict[str, int]) -> None:
            published = WATCHED.labels(context.fleet.name, source)
            async for events in watcher.watch():
                await lease.confirm()
                for event in events:
                    if isinstance(event, SyncStart):
                        finished.pop(event.id, None)
                for event, sequence in zip(events, await context.fleet.inbox.publish(events), strict=True):
                    if isinstance(event, SyncStart):
                        finished.pop(event.id, None)
                    elif isinstance(event, SyncFinish):
                        finished[event.id] = sequence
                if events:
                    published.inc(len(events))
                    WATCHED_AT.labels(context.fleet.name, source).set_to_current_time()

        async def watch(source: str, watcher: Watcher) -> None:
            # The inbox sequence at which this watch ended each sync that it does not have open now.
            finished: dict[str, int] = {}
            lists = watcher is platform.watcher
            guards = (
                [_list_again(context.fleet), _notice_stray_sync(context.fleet, finished)] if lists else []
            )
            async with task_group(*guards):
                await relay(source, watcher, finished)

        feeds = {f"feed-{number}": feed for number, feed in enumerate(platform.feeds, 1)}
        sources = {"platform": platform.watcher, **feeds}
        watches = [partial(watch, source, watcher) for source, watcher in sources.items() if watcher]
        if platform.surveyor:
            watches.append(partial(platform.surveyor.survey, Link(context.fleet)))
        async with task_group(*(supervise("a watch", work) for work in watches)):
            # After a recovery the platform has to be listed again.
            await stop_when_damaged(context.fleet)


async def _list_again(fleet: Fleet) -> None:
    """Interrupt the watch once a brake has been on for a while, since a new watch begins with a listing."""
    seen: dict[int, float] = {}
    while not any(monotonic() - since >= _LIST_AGAIN_SECONDS for since in seen.values()):
        await asyncio.sleep(_LIST_AGAIN_SECONDS / 20)
        with suppress(*OUTAGES, DecodeError):
            brakes = (await fleet.snapshot.status()).brakes.values()
            seen = {brake.revision: seen.get(brake.revision, monotonic()) for brake in brakes}
    raise Interrupted("removals are held, so the platform is listed again")


async def _notice_stray_sync(fleet: Fleet, finished: Mapping[str, int]) -> None:
    """Interrupt the watch if a sync that it has finished is open again.

    A watcher that was cut off has lost its lease, but the start of its listing may still arrive. Nobody would
    finish that sync, so nothing would be decided until it lapsed.
    """
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        with suppress(*OUTAGES, DecodeError):
            judged = await fleet.snapshot.inbox_position()
            syncs = (await fleet.snapshot.status()).syncs
            if any(finished.get(sync, inf) <= judged for sync in syncs):
                break
    raise Interrupted("another watcher has left a sync open, so the platform is listed again")


WORKER = Worker(run, mirrored=lambda platform: platform.surveyor)
