"""A process that stops closes everything, however slowly its servers answer."""

import asyncio
import gc
from dataclasses import replace
from urllib.parse import urlsplit

from dunnage.cli.config import wiring
from dunnage.cli.config.settings import FleetEntry, Settings
from dunnage.runtime.base.tasks import end
from tests.support.live import eventually
from tests.support.network import Link


async def test_a_slow_server_does_not_cut_the_closing_short(live):
    address, unretrieved, closed = urlsplit(live.servers.nats.url), [], []

    async def close():
        await asyncio.sleep(0)
        closed.append(True)

    async def is_ready():
        return not await process.unready()

    with Link(address.port) as link:
        url = live.servers.nats.url.replace(f":{address.port}", f":{link.port}")
        settings = Settings(nats_url=url, redis_url=live.servers.redis.url)
        workers = wiring.named_workers(["scheduler"], settings)
        process = wiring.application(settings, {live.name: FleetEntry()}, workers)
        task = asyncio.create_task(process.run())
        try:
            await eventually(is_ready)
            fleet = process.main.fleets[live.name]
            fleet.platform = replace(fleet.platform, closers=(close,))
            asyncio.get_running_loop().set_exception_handler(lambda _, context: unretrieved.append(context))
            link.delay = 0.2
        finally:
            await end(task)
    gc.collect()
    assert (unretrieved, closed, fleet.nats.is_closed) == ([], [True], True)
