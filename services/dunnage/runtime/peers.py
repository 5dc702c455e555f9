"""How the replicas of one worker find each other, and so their shares of a fleet's work.

They announce themselves every second and are forgotten after a silence. Replicas that disagree for a moment
repeat or delay some work, which the ledger's checks make harmless.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from uuid import uuid4

from nats.aio.client import Client
from nats.aio.msg import Msg

from dunnage.engine.planners import Share
from dunnage.runtime.tasks import OUTAGES, alongside

_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 3.5


class Peers:
    def __init__(self, nats: Client, fleet: str, worker: str, able: Callable[[], bool]) -> None:
        """While it is not `able` to work, a replica is silent, so that its share passes to the others."""
        self._able = able
        self._nats, self._subject = nats, f"dunnage.peers.{fleet}.{worker}"
        self._me = uuid4().hex.encode()
        self._heard: dict[bytes, float] = {}
        self._clock = asyncio.get_running_loop().time

    def share(self) -> Share:
        self._heard = {peer: at for peer, at in self._heard.items() if self._clock() - at < _SILENCE_SECONDS}
        return Share(sum(peer < self._me for peer in self._heard), len(self._heard) + 1)

    @asynccontextmanager
    async def joined(self) -> AsyncIterator["Peers"]:
        subscription = await self._nats.subscribe(self._subject, cb=self._hear)
        try:
            async with alongside(self._beat()):
                yield self
        finally:
            with suppress(*OUTAGES):
                await subscription.unsubscribe()
                await self._nats.publish(self._subject, b"-" + self._me)

    async def _beat(self) -> None:
        while True:
            await self._announce()
            await asyncio.sleep(_BEAT_SECONDS)

    async def _hear(self, message: Msg) -> None:
        sign, peer = message.data[:1], message.data[1:]
        if sign == b"-":
            self._heard.pop(peer, None)
        elif peer != self._me:
            stranger = peer not in self._heard
            self._heard[peer] = self._clock()
            if stranger:
                await self._announce()

    async def _announce(self) -> None:
        if self._able():
            await self._nats.publish(self._subject, b"+" + self._me)
