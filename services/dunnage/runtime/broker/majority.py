"""Leaves a NATS server that is cut off from the rest of its cluster.

Such a server keeps its clients and answers their pings, but can store nothing. So a process that stayed with
it would be idle for as long as the partition lasts, although the other servers work.
"""

import asyncio
from collections.abc import Callable

from nats.aio.client import Client

from dunnage.runtime.base.telemetry import log
from dunnage.runtime.broker.streams import is_clustered

# This is longer than an election, after which the server works again by itself.
_PATIENCE_SECONDS = 10
_DRAWS, _POLL_SECONDS = 5, 0.1


async def stay_with_majority(nats: Client, writes: Callable[[], int]) -> None:
    """Change servers whenever the count `writes` stands still. It grows while the server works."""
    seen, silent = writes(), 0
    while True:
        # Turns are counted and not time, so that a process that was paused blames no server.
        await asyncio.sleep(1)
        stuck = nats.is_connected and is_clustered(nats) and writes() == seen
        seen, silent = writes(), silent + 1 if stuck else 0
        if silent >= _PATIENCE_SECONDS:
            log.warning("this NATS server stores nothing, so another is tried")
            silent = 0
            await _leave(nats)


async def _leave(nats: Client) -> None:
    """Reconnect until another server is reached. The client draws one at random, and may draw the same."""
    left = nats._server_info.get("server_id")
    for _ in range(_DRAWS):
        await nats.force_reconnect()
        while nats.is_reconnecting or nats.is_connecting:
            await asyncio.sleep(_POLL_SECONDS)
        if nats._server_info.get("server_id") != left:
            return
