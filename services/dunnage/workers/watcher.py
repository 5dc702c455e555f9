"""The watcher: publishes to the inbox what the platform reports."""

import asyncio
from functools import partial

from dunnage.runtime.application import Worker
from dunnage.runtime.context import FleetContext
from dunnage.runtime.ports import Watcher
from dunnage.runtime.tasks import alongside, persist


async def run(context: FleetContext) -> None:
    platform = context.fleet.platform
    context.ready = lambda: True

    async def relay(watcher: Watcher) -> None:
        async for events in watcher.watch():
            await context.fleet.inbox.publish(events)

    if watchers := [watcher for watcher in (platform.watcher, *platform.feeds) if watcher]:
        async with context.lease(), alongside(*(persist("a watch", partial(relay, one)) for one in watchers)):
            await asyncio.Event().wait()


WORKER = Worker(run, mirrored=False)
