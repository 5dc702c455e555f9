"""Workers in this process behind a real HTTP socket, and a client of it."""

import socket
from contextlib import asynccontextmanager

import httpx

from dunnage.cli.config import wiring
from dunnage.cli.config.settings import Settings
from dunnage.platforms.openstack.cortex.request import ROUTE
from dunnage.runtime.base.tasks import task_group
from dunnage_schemas.codec import convert
from tests.support.cortex import request
from tests.support.live import eventually


class Client(httpx.AsyncClient):
    async def offer(self, *arguments, params=None, headers=None, **more):
        return await self.post(ROUTE, json=request(*arguments, **more), params=params, headers=headers)

    async def ask(self, *arguments, **more):
        """The hosts, with spaces between them, or else the status."""
        response = await self.offer(*arguments, **more)
        return " ".join(response.json()["hosts"]) if response.status_code == 200 else response.status_code

    async def comes_to(self, expected, *arguments, **more):
        """Wait until a read-only request gets this answer."""

        async def does():
            return await self.ask(*arguments, options={"read_only": True}, **more) == expected

        await eventually(does)


@asynccontextmanager
async def served(live, *workers, api=None, fleets=None, **entry):
    """The ledger and the api, unless other workers are named. `fleets` are further ones."""
    addresses = {"natsUrl": live.servers.nats.url, "redisUrl": live.servers.redis.url}
    written = addresses | {"api": api or {}, "fleets": {live.name: entry} | (fleets or {})}
    settings = convert(written, Settings)
    application = wiring.application(settings, settings.fleets, workers or ("ledger", "api"))

    async def ready():
        return not await application.unready()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            task_group(application.serve(listener)),
            Client(base_url=url, timeout=60, trust_env=False, verify=False) as client,
        ):
            await eventually(ready)
            yield client
