"""The watcher: publishes to the inbox what the platform reports."""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec import DecodeError

from dunnage.runtime.application import Worker
from dunnage.runtime.context import FleetContext
from dunnage.runtime.damage import stop_when_damaged
from dunnage.runtime.fleet import Fleet
from dunnage.runtime.link import Link
from dunnage.runtime.ports import Watcher
from dunnage.runtime.tasks import OUTAGES, Interrupted, alongside, persist
from dunnage.runtime.telemetry import WATCHED, WATCHED_AT

# A platform that gave a wrong listing has this long to recover before it is asked to confirm it.
_LIST_AGAIN_SECONDS = 300.0


async def run(context: FleetContext) -> None:
    platform = context.fleet.platform
    context.ready = lambda: True

    if not (platform.watcher or platform.feeds or platform.surveyor):
        return
    async with context.lease() as lease:

        async def relay(source: str, watcher: Watcher) -> None:
            published = WATCHED.labels(context.fleet.name, source)
            async for events in watcher.watch():
                await lease.confirm()
                await context.fleet.inbox.publish(events)
                if events:
                    published.inc(len(events))
                    WATCHED_AT.labels(context.fleet.name, source).set_to_current_time()

        async def watch(source: str, watcher: Watcher) -> None:
            async with alongside(*[_list_again(context.fleet)] if watcher is platform.watcher else []):
                await relay(source, watcher)

        feeds = {f"feed-{number}": feed for number, feed in enumerate(platform.feeds, 1)}
        sources = {"platform": platform.watcher, **feeds}
        watches = [partial(watch, source, watcher) for source, watcher in sources.items() if watcher]
        if platform.surveyor:
            watches.append(partial(platform.surveyor.survey, Link(context.fleet)))
        async with alongside(*(persist("a watch", one) for one in watches)):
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


WORKER = Worker(run, mirrored=lambda platform: platform.surveyor)
