"""Gives all processes of a fleet one time, which does not jump while any of them runs.

A process that starts takes the time from one that runs, or else from NATS. It then follows the leading
ledger, so a standby already has the time when it takes over. The leader leans towards NATS's clock, fast
enough to cancel drift and too slowly to change a wait noticeably. No host's own clock has a say.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Literal

from msgspec import DecodeError
from nats.aio.client import Client
from nats.js.kv import KeyValue

from dunnage.runtime.base.clock import Clock
from dunnage.runtime.base.tasks import OUTAGES, Interrupted
from dunnage.runtime.broker.streams import API_SECONDS, LEASE_BUCKET, LEASE_SECONDS, open_bucket
from dunnage.runtime.broker.subscriptions import subscribed
from dunnage_schemas.codec import decode, encode

if TYPE_CHECKING:
    from faststream.nats import NatsBroker

Source = Literal["leader", "any"]

_TICK_SECONDS = 2.0
_ANSWER_SECONDS = 1.0
# The most by which leaning makes a wait longer or shorter.
_LEAN = 0.01


def _ahead(reading: float, asked: float, answered: float) -> float:
    """Return how far at least another clock is ahead, given that it was read between two times of ours."""
    return reading - min(max(reading, asked), answered)


class Timekeeper:
    def __init__(self, nats: Client, fleet: str, replicas: int | None) -> None:
        self.clock, self.is_set = Clock(), asyncio.Event()
        self._nats, self._fleet, self._replicas, self._leading = nats, fleet, replicas, False
        # How often NATS's clock has been read, each time by storing a message.
        self.readings = 0

    async def keep(self, broker: "NatsBroker") -> None:
        """Set the clock, and keep it right for ever."""
        leases = await open_bucket(self._nats, LEASE_BUCKET, LEASE_SECONDS, self._replicas)
        if not self.is_set.is_set():
            await self._read_nats(leases)
            if not (await self.follow("leader") or await self.follow("any")):
                self.clock.advance(self.clock.nats_skew)
            self.is_set.set()
        async with subscribed(broker, self._subject("any"), self._answer):
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                following = not self._leading and await self.follow("leader")
                with suppress(*OUTAGES):
                    await self._read_nats(leases)
                    if not following:
                        most = _LEAN * _TICK_SECONDS
                        self.clock.advance(min(max(self.clock.nats_skew, -most), most))

    async def follow(self, source: Source) -> bool:
        """Take the time from another process. Returns whether one answered."""
        with suppress(DecodeError, *OUTAGES):
            asked = self.clock.seconds()
            reply = await self._nats.request(self._subject(source), timeout=_ANSWER_SECONDS)
            self.clock.advance(_ahead(decode(reply.data, float), asked, self.clock.seconds()))
            return True
        return False

    @asynccontextmanager
    async def leading(self, broker: "NatsBroker") -> AsyncIterator[None]:
        """Within the block, the fleet's other processes follow this one."""
        self._leading = True
        try:
            async with subscribed(broker, self._subject("leader"), self._answer):
                yield
        finally:
            self._leading = False

    def _subject(self, source: Source) -> str:
        return f"dunnage.clock.{self._fleet}.{source}"

    async def _answer(self, _: bytes) -> bytes:
        return encode(self.clock.seconds())

    async def _read_nats(self, leases: KeyValue) -> None:
        """NATS tells its time only by stamping a message. A later message of another process serves too."""
        key, asked = f"{self._fleet}.clock", self.clock.seconds()
        await leases.put(key, b"")
        self.readings += 1
        jetstream = self._nats.jetstream(timeout=API_SECONDS)
        stamp = (await jetstream.get_last_msg(f"KV_{LEASE_BUCKET}", f"$KV.{LEASE_BUCKET}.{key}")).time
        if stamp is None:
            raise Interrupted("NATS does not tell its time")
        self.clock.nats_skew = _ahead(stamp.timestamp(), asked, self.clock.seconds())
