"""`Fleet` holds one process's clients for a fleet's streams, snapshot and ledger.

The application makes one for its workers, and `visit` makes one for a command.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import nats
from nats.aio.client import Client
from redis.asyncio import Redis

from dunnage.runtime.base.settings import FleetSettings
from dunnage.runtime.base.tasks import OUTAGES, Interrupted, describe
from dunnage.runtime.broker.endpoints import Endpoints
from dunnage.runtime.broker.streams import ensure_streams
from dunnage.runtime.fleet.ports import Platform
from dunnage.runtime.store.checkpoints import Checkpoints
from dunnage.runtime.store.dead_letters import DeadLetters
from dunnage.runtime.store.history import History
from dunnage.runtime.store.inbox import Inbox
from dunnage.runtime.store.ledger_client import LedgerClient
from dunnage.runtime.store.log import Log
from dunnage.runtime.store.mirror import Mirror
from dunnage.runtime.store.snapshot import Snapshot
from dunnage.runtime.store.timekeeping import Timekeeper

if TYPE_CHECKING:
    from faststream.nats import NatsBroker


class Fleet:
    # The application sets this for its workers. A command subscribes to nothing, and has none.
    broker: "NatsBroker"

    def __init__(
        self,
        name: str,
        nats: Client,
        redis: Redis,
        settings: FleetSettings | None = None,
        platform: Platform | None = None,
        replicas: int | None = None,
    ) -> None:
        self.name, self.nats, self.replicas = name, nats, replicas
        self.settings, self.platform = settings or FleetSettings(), platform or Platform()
        self.timekeeper = Timekeeper(nats, name, replicas)
        self.clock = self.timekeeper.clock
        self.inbox = Inbox(nats, name)
        self.dead = DeadLetters(nats, name)
        self.log = Log(nats, name)
        self.checkpoints = Checkpoints(nats, self.log, replicas)
        self.history = History(self.log, self.checkpoints)
        self.snapshot = Snapshot(redis, name)
        self.ledger = LedgerClient(nats, name)
        # Every worker of the process shares this mirror, except the ledger, which writes to its own.
        self.mirror = self.new_mirror()
        if self.platform.guard:
            self.platform.guard.attach(self)

    def new_mirror(self) -> Mirror:
        return Mirror(self.log, self.snapshot, self.checkpoints)

    async def ensure_streams(self) -> None:
        """Create the streams that are missing. Raises unless the log takes facts."""
        await ensure_streams(self.nats, self.name, self.replicas)
        await self.log.require_open()


@asynccontextmanager
async def visit(name: str, endpoints: Endpoints) -> AsyncIterator[Fleet]:
    """Connect for one command, which fails soon if NATS is not there."""
    causes: list[Exception] = []

    async def remember(error: Exception) -> None:
        causes.append(error)

    login, redis = endpoints.nats_login(), endpoints.open_redis()
    retries: dict[str, Any] = {"max_reconnect_attempts": 4, "reconnect_time_wait": 0.5}
    try:
        client = await nats.connect(endpoints.nats_servers, error_cb=remember, **retries, **login)
    except OUTAGES as error:
        # A server that refuses a client may reset the connection before its words have been read.
        refusals = (failure for failure in causes if not isinstance(failure, ConnectionError))
        cause = next(refusals, causes[0] if causes else error)
        hint = ""
        if isinstance(cause, ConnectionRefusedError):
            hint = "; start `dunnage up`, or set DUNNAGE_NATS_URL"
        elif "authorization" in str(cause).lower() and "@" not in endpoints.nats_url:
            hint = "; if it is a private server, set DUNNAGE_DATA to its data folder"
        raise Interrupted(f"cannot reach NATS at {endpoints.nats_place} ({describe(cause)}){hint}") from None
    try:
        yield Fleet(name, client, redis, replicas=endpoints.nats.replicas)
    except OUTAGES:
        # NATS answers a forbidden request only on the side, so the request itself has just timed out.
        for cause in causes:
            if "permissions violation" in str(cause).lower():
                raise Interrupted(describe(cause)) from None
        raise
    finally:
        await redis.aclose()
        with suppress(*OUTAGES):
            await client.close()
