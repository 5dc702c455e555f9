"""Leases in NATS key-value, which let one replica work while the others stand by.

A lease keeps two replicas from working at once, and if that fails the log refuses the one that is behind.
Standbys announce how many fleets their process leads for that worker. The one with fewest takes a free lease
first, and a holder with two more than that hands one over, so that fleets spread over the replicas.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf
from threading import Lock
from time import monotonic
from typing import Any
from uuid import uuid4

from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError, NotFoundError
from nats.js.kv import KeyValue

from dunnage.runtime.base.tasks import OUTAGES, Interrupted, task_group
from dunnage.runtime.base.telemetry import LEADING, LEASES, log
from dunnage.runtime.broker.streams import LEASE_BUCKET, LEASE_SECONDS, create_key, open_bucket
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.peers import Peers

_RENEW_SECONDS = 1.0
_POLL_SECONDS = 0.25
_DEFERRING_SECONDS = 1.5
# A process hands over at most one lease in this time, so that the taker can announce its new count.
_HAND_OVER_SECONDS = 3.0


class LeaseLost(Interrupted):
    def __init__(self) -> None:
        super().__init__("the lease was lost")


async def open_leases(fleet: Fleet) -> KeyValue:
    return await open_bucket(fleet.nats, LEASE_BUCKET, LEASE_SECONDS, fleet.replicas)


async def is_held(fleet: Fleet, worker: str) -> bool:
    with suppress(NotFoundError):
        await (await fleet.nats.jetstream().key_value(LEASE_BUCKET)).get(f"{fleet.name}.{worker}")
        return True
    return False


@asynccontextmanager
async def alone(fleet: Fleet, name: str) -> AsyncIterator[bool]:
    """Hold a name for a command, and say whether that worked. It waits out a holder that was killed."""
    bucket, key = await open_leases(fleet), f"{fleet.name}.{name}"
    until = monotonic() + LEASE_SECONDS + 2 * _RENEW_SECONDS
    while not await create_key(bucket, key, b"command"):
        if monotonic() > until:
            yield False
            return
        await asyncio.sleep(_POLL_SECONDS)

    async def keep() -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(*OUTAGES):
                await bucket.put(key, b"command")

    try:
        async with task_group(keep()):
            yield True
    finally:
        if fleet.nats.is_connected:
            with suppress(*OUTAGES):
                await bucket.delete(key)


class _LeaseCounts:
    """Counts the leases that this process holds for each worker. Each fleet may have a thread of its own."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._handed_at: dict[str, float] = {}
        self._lock = Lock()

    def add(self, worker: str, count: int) -> None:
        with self._lock:
            self.counts[worker] += count

    def hands_over(self, worker: str, fewest: float) -> bool:
        """Whether to give a lease up now, if the least busy standby holds `fewest`."""
        with self._lock:
            rested = monotonic() - self._handed_at.get(worker, -inf) > _HAND_OVER_SECONDS
            if handing := rested and self.counts[worker] >= fewest + 2:
                self._handed_at[worker] = monotonic()
            return handing


_HELD = _LeaseCounts()


class Lease:
    """One replica's claim to be the only one that works as a certain worker of a fleet."""

    def __init__(self, fleet: Fleet, worker: str, ready: Callable[[], bool]) -> None:
        """The replica offers itself as a standby only while it is `ready` to take over at once."""
        self._fleet, self._worker, self._key = fleet, worker, f"{fleet.name}.{worker}"
        self._holder, self.holding = uuid4().hex.encode(), False
        able, load = lambda: not self.holding and ready(), lambda: _HELD.counts[worker]
        self._standbys = Peers(fleet, f"{worker}.standby", able, load)
        self._bucket: KeyValue
        self._revision, self._renewed_at, self._renewing = 0, 0.0, asyncio.Lock()

    @asynccontextmanager
    async def held(self, *meanwhile: Callable[[], Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
        """Wait for the lease, doing `meanwhile`. The block is cancelled if it is lost or handed over."""
        LEADING.labels(self._fleet.name, self._worker).set(0)
        taken = LEASES.labels(self._fleet.name, self._worker)
        async with self._standbys.joined():
            async with task_group(*(work() for work in meanwhile)):
                await self._acquire()
            log.info("leading")
            taken.inc()
            self._hold(True)
            try:
                async with task_group(self._keep()):
                    yield
            finally:
                self._hold(False)
                if self._fleet.nats.is_connected:
                    with suppress(*OUTAGES):
                        await self._bucket.delete(self._key, last=await self._own_revision())

    async def confirm(self, *, retake: bool = False) -> None:
        """Renew the lease if it may be about to lapse, or raise `LeaseLost`. Call this before acting.

        With `retake`, a lease that lapsed meanwhile is good again if nobody else has it.
        """
        if monotonic() - self._renewed_at > LEASE_SECONDS - _RENEW_SECONDS:
            await self._renew(retake=retake)

    def _hold(self, holding: bool) -> None:
        self.holding = holding
        _HELD.add(self._worker, 1 if holding else -1)
        LEADING.labels(self._fleet.name, self._worker).set(holding)

    async def _acquire(self) -> None:
        self._bucket = await open_leases(self._fleet)
        while True:
            if _HELD.counts[self._worker]:
                await asyncio.sleep(_POLL_SECONDS)
            if self._standbys.least_load() < _HELD.counts[self._worker]:
                await asyncio.sleep(_DEFERRING_SECONDS)
            began = monotonic()
            if revision := await create_key(self._bucket, self._key, self._holder):
                self._renewed_at, self._revision = began, revision
                return
            if not _HELD.counts[self._worker]:
                await asyncio.sleep(_POLL_SECONDS)

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            try:
                await self._renew()
            except OUTAGES as error:
                if isinstance(error, LeaseLost) or monotonic() - self._renewed_at > LEASE_SECONDS:
                    raise
            if _HELD.hands_over(self._worker, self._standbys.least_load()):
                raise Interrupted("the lease goes to a replica that leads fewer fleets")

    async def _renew(self, *, retake: bool = False) -> None:
        async with self._renewing:
            began, update = monotonic(), partial(self._bucket.update, self._key, self._holder)
            try:
                try:
                    self._revision = await update(last=self._revision)
                except KeyWrongLastSequenceError:
                    self._revision = await update(last=await self._own_revision())
            except (KeyWrongLastSequenceError, LeaseLost):
                if not retake or not (revision := await create_key(self._bucket, self._key, self._holder)):
                    raise LeaseLost from None
                self._revision = revision
            self._renewed_at = began

    async def _own_revision(self) -> int:
        """Read the revision of our entry, since a renewal that went unanswered may have been stored."""
        with suppress(KeyNotFoundError):
            entry = await self._bucket.get(self._key)
            if entry.value == self._holder and entry.revision is not None:
                return entry.revision
        raise LeaseLost
