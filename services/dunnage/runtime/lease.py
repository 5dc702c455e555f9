"""Leases in NATS key-value, which let one replica work while the others stand by.

A lease only prevents duels. What a holder writes after losing it is stopped by the log's fence.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from uuid import uuid4

from nats.aio.client import Client
from nats.js.errors import BucketNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from dunnage.runtime.tasks import OUTAGES, Interrupted, alongside
from dunnage.runtime.telemetry import LEADING, log

# A standby takes over within the life of a lease plus one poll.
LIFE_SECONDS = 5.0
_RENEW_SECONDS = 1.0
_POLL_SECONDS = 0.25


async def open_bucket(nats: Client, name: str, life: float | None = None) -> KeyValue:
    jetstream = nats.jetstream(timeout=2)
    try:
        return await jetstream.key_value(name)
    except BucketNotFoundError:
        return await jetstream.create_key_value(bucket=name, ttl=life, history=1)


class Lease:
    def __init__(self, nats: Client, fleet: str, worker: str) -> None:
        self._nats, self._key = nats, f"{fleet}.{worker}"
        self._holder = uuid4().hex.encode()
        self._leading = LEADING.labels(fleet, worker)
        self._bucket: KeyValue
        self._revision = 0

    async def acquire(self) -> None:
        self._bucket = await open_bucket(self._nats, "dunnage-leases", LIFE_SECONDS)
        while True:
            with suppress(KeyWrongLastSequenceError):
                self._revision = await self._bucket.create(self._key, self._holder)
                return
            await asyncio.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Renew an acquired lease while the block runs, cancel the block if it is lost, and hand it back."""
        log.info("leading")
        self._leading.set(1)
        try:
            async with alongside(self._renew()):
                yield
        finally:
            self._leading.set(0)
            if self._nats.is_connected:
                with suppress(*OUTAGES):
                    await self._bucket.delete(self._key, last=await self._own_revision())

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            try:
                self._revision = await self._bucket.update(self._key, self._holder, last=self._revision)
            except (KeyWrongLastSequenceError, TimeoutError):
                self._revision = await self._own_revision()

    async def _own_revision(self) -> int:
        """A renewal that went unanswered may have been stored all the same."""
        entry = await self._bucket.get(self._key)
        if entry.value != self._holder or entry.revision is None:
            raise Interrupted("the lease was lost")
        return entry.revision
