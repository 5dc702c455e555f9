"""The watcher: publishes to the inbox what the platform reports."""

from functools import partial

from dunnage.runtime.application import Worker
from dunnage.runtime.context import FleetContext
from dunnage.runtime.damage import stop_when_damaged
from dunnage.runtime.link import Link
from dunnage.runtime.ports import Watcher
from dunnage.runtime.tasks import alongside, persist
from dunnage.runtime.telemetry import WATCHED, WATCHED_AT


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

        feeds = {f"feed-{number}": feed for number, feed in enumerate(platform.feeds, 1)}
        sources = {"platform": platform.watcher, **feeds}
        watches = [partial(relay, source, watcher) for source, watcher in sources.items() if watcher]
        if platform.surveyor:
            watches.append(partial(platform.surveyor.survey, Link(context.fleet)))
        async with alongside(*(persist("a watch", one) for one in watches)):
            # After a recovery the platform has to be listed again.
            await stop_when_damaged(context.fleet)


WORKER = Worker(run, mirrored=lambda platform: platform.surveyor)
