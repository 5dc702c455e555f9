"""One process's handles on one fleet."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import nats
from nats.aio.client import Client
from redis.asyncio import Redis

from dunnage.runtime.inbox import Inbox
from dunnage.runtime.log import Log
from dunnage.runtime.mirror import Mirror
from dunnage.runtime.ports import Platform
from dunnage.runtime.proposing import LedgerClient
from dunnage.runtime.settings import FleetSettings
from dunnage.runtime.snapshot import Snapshot
from dunnage.runtime.tasks import OUTAGES, Interrupted, describe


class Fleet:
    def __init__(
        self,
        name: str,
        nats: Client,
        redis: Redis,
        settings: FleetSettings | None = None,
        platform: Platform | None = None,
    ) -> None:
        self.name, self.nats = name, nats
        self.settings, self.platform = settings or FleetSettings(), platform or Platform()
        self.inbox = Inbox(nats, name)
        self.log = Log(nats, name)
        self.snapshot = Snapshot(redis, name)
        self.ledger = LedgerClient(nats, name)
        # Shared by every worker of the process but the ledger, which writes to a mirror of its own.
        self.mirror = Mirror(self.log, self.snapshot)


def without_secrets(url: str) -> str:
    parts = urlsplit(url if "://" in url else f"//{url}")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}".removeprefix("://")


def open_redis(url: str) -> Redis:
    client: Redis = Redis.from_url(url, socket_connect_timeout=2, socket_timeout=30)
    return client


@asynccontextmanager
async def visit(name: str, nats_url: str, redis_url: str) -> AsyncIterator[Fleet]:
    """Connect for one command, which fails soon if NATS is not there."""
    causes: list[Exception] = []

    async def remember(error: Exception) -> None:
        causes.append(error)

    try:
        client = await nats.connect(
            nats_url, error_cb=remember, max_reconnect_attempts=4, reconnect_time_wait=0.5
        )
    except OUTAGES as error:
        cause = describe(causes[-1] if causes else error)
        raise Interrupted(
            f"cannot reach NATS at {without_secrets(nats_url)} ({cause}); "
            "start `dunnage up`, or set DUNNAGE_NATS_URL"
        ) from None
    redis = open_redis(redis_url)
    try:
        yield Fleet(name, client, redis)
    finally:
        await redis.aclose()
        with suppress(*OUTAGES):
            await client.close()
