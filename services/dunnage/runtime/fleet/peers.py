"""Lets the replicas of one worker find each other, and so share a fleet's work.

They announce themselves every second and are forgotten after a silence. Replicas that disagree for a moment
repeat or delay some work, which the ledger's checks make harmless.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from math import inf
from uuid import uuid4

from dunnage.engine.planners import Share
from dunnage.runtime.base.tasks import OUTAGES, task_group
from dunnage.runtime.broker.subscriptions import subscribed
from dunnage.runtime.fleet.handles import Fleet

_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 3.5


class Peers:
    def __init__(
        self, fleet: Fleet, worker: str, able: Callable[[], bool], load: Callable[[], int] = lambda: 0
    ) -> None:
        """While it is not `able` to work, a replica is silent, so that its share passes to the others."""
        self._able, self._load = able, load
        self._broker, self._subject = fleet.broker, f"dunnage.peers.{fleet.name}.{worker}"
        self._me = uuid4().hex.encode()
        # For each other replica, this holds when it was last heard, and the load that it announced.
        self._heard: dict[bytes, tuple[float, int]] = {}
        self._clock = asyncio.get_running_loop().time

    def share(self) -> Share:
        others = self._others()
        return Share(sum(peer < self._me for peer in others), len(others) + 1)

    def least_load(self) -> float:
        return min((load for _, load in self._others().values()), default=inf)

    def _others(self) -> dict[bytes, tuple[float, int]]:
        since = self._clock() - _SILENCE_SECONDS
        self._heard = {peer: heard for peer, heard in self._heard.items() if heard[0] > since}
        return self._heard

    @asynccontextmanager
    async def joined(self) -> AsyncIterator["Peers"]:
        try:
            async with subscribed(self._broker, self._subject, self._hear), task_group(self._beat()):
                yield self
        finally:
            with suppress(*OUTAGES):
                await self._broker.publish(b"-" + self._me, self._subject)

    async def _beat(self) -> None:
        while True:
            await self._announce()
            await asyncio.sleep(_BEAT_SECONDS)

    async def _hear(self, message: bytes) -> None:
        """Take in an announcement, `+<id> <load>`, or a farewell, `-<id>`."""
        sign, (peer, _, load) = message[:1], message[1:].partition(b" ")
        if sign == b"-":
            self._heard.pop(peer, None)
        elif peer != self._me:
            stranger = peer not in self._heard
            self._heard[peer] = self._clock(), int(load)
            if stranger:
                await self._announce()

    async def _announce(self) -> None:
        if self._able():
            await self._broker.publish(b"+%b %d" % (self._me, self._load()), self._subject)
