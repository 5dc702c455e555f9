"""The watcher: publishes to the inbox what the platform reports."""

import asyncio
from functools import partial

from dunnage.runtime.application import Worker
from dunnage.runtime.context import FleetContext
from dunnage.runtime.link import Link
from dunnage.runtime.ports import Watcher
from dunnage.runtime.tasks import alongside, persist


async def run(context: FleetContext) -> None:
    platform = context.fleet.platform
    context.ready = lambda: True

    if not (platform.watcher or platform.feeds or platform.surveyor):
        return
    async with context.lease() as lease:

        async def relay(watcher: Watcher) -> None:
            async for events in watcher.watch():
                await lease.confirm()
                await context.fleet.inbox.publish(events)

        watches = [partial(relay, watcher) for watcher in (platform.watcher, *platform.feeds) if watcher]
        if platform.surveyor:
            watches.append(partial(platform.surveyor.survey, Link(context.fleet)))
        async with alongside(*(persist("a watch", one) for one in watches)):
            await asyncio.Event().wait()


WORKER = Worker(run, mirrored=lambda platform: platform.surveyor)
