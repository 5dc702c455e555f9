"""Runs workers for some fleets as one FastStream application.

Each worker of each fleet is a task of its own, and is started again whenever it fails. So an outage of a
server, or a fault in one fleet, ends neither the process nor another fleet's work.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import structlog
from faststream import FastStream
from faststream.nats import NatsBroker
from nats.aio.client import Client

from dunnage.runtime.context import FleetContext
from dunnage.runtime.fleet import Fleet, open_redis, without_secrets
from dunnage.runtime.ports import Platform
from dunnage.runtime.settings import FleetSettings
from dunnage.runtime.streams import ensure_streams
from dunnage.runtime.tasks import OUTAGES, alongside, describe, persist
from dunnage.runtime.telemetry import log
from dunnage.runtime.web import Site, serving


@dataclass(frozen=True, slots=True)
class Worker:
    run: Callable[[FleetContext], Awaitable[None]]
    # Declares the worker's FastStream subscribers.
    subscribe: Callable[[NatsBroker, FleetContext], None] | None = None
    # Whether it reads the process's shared mirror.
    mirrored: bool | Callable[[Platform], object] = True
    # Its HTTP routes, which are one set for all of the process's fleets.
    site: Site | None = None

    def mirrors(self, platform: Platform) -> bool:
        return bool(self.mirrored(platform) if callable(self.mirrored) else self.mirrored)


@dataclass(frozen=True, slots=True)
class FleetWiring:
    settings: FleetSettings
    platform: Callable[[Client], Platform]


class Application:
    def __init__(
        self, nats_url: str, redis_url: str, fleets: Mapping[str, FleetWiring], workers: Mapping[str, Worker]
    ) -> None:
        self.fleets: dict[str, Fleet] = {}
        self._wirings, self._workers = fleets, workers
        self._contexts: list[FleetContext] = []
        self._nats: Client | None = None
        self._nats_url, self._redis = without_secrets(nats_url), open_redis(redis_url)
        self._broker = NatsBroker(
            nats_url,
            name="dunnage",
            max_reconnect_attempts=-1,
            reconnect_time_wait=1,
            ping_interval=5,
            error_cb=self._report,
            drain_timeout=2,
            graceful_timeout=2,
            apply_types=False,
            logger=None,
        )

    async def serve(self, listener: socket.socket) -> None:
        """Work until cancelled. The routes answer from the start, also while NATS cannot be reached."""
        site = next((worker.site for worker in self._workers.values() if worker.site), None)
        async with serving(listener, self.unready, site), self.running():
            await asyncio.Event().wait()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Application"]:
        nats = await self._broker.connect()
        jobs = []
        for name, wiring in self._wirings.items():
            fleet = self.fleets[name] = Fleet(name, nats, self._redis, wiring.settings, wiring.platform(nats))
            if any(worker.mirrors(fleet.platform) for worker in self._workers.values()):
                jobs.append(partial(self._keep, fleet, "mirror", fleet.mirror.follow))
            for worker_name, worker in self._workers.items():
                context = FleetContext(fleet, worker_name)
                if worker.subscribe:
                    worker.subscribe(self._broker, context)
                self._contexts.append(context)
                jobs.append(partial(self._keep, fleet, worker_name, partial(worker.run, context)))
        application = FastStream(self._broker, logger=None)
        try:
            await application.start()
            async with alongside(*(job() for job in jobs)):
                self._nats = nats
                yield self
        finally:
            self._nats = None
            with suppress(*OUTAGES):
                await application.stop()
            with suppress(*OUTAGES):
                await nats.close()
            await self._redis.aclose()
            for fleet in self.fleets.values():
                for close in fleet.platform.closers:
                    await close()

    async def unready(self) -> str | None:
        if self._nats is None or not self._nats.is_connected:
            return "not connected to NATS"
        for context in self._contexts:
            if not context.ready():
                return f"the {context.worker} of the fleet {context.fleet.name} is starting"
        try:
            async with asyncio.timeout(2):
                await self._redis.ping()
        except OUTAGES:
            return "Redis does not answer"
        return None

    async def _keep(self, fleet: Fleet, name: str, work: Callable[[], Awaitable[None]]) -> None:
        async def attempt() -> None:
            await ensure_streams(fleet.nats.jetstream(), fleet.name)
            await work()

        structlog.contextvars.bind_contextvars(fleet=fleet.name, worker=name)
        await persist(f"the {name}", attempt)

    async def _report(self, error: Exception) -> None:
        log.warning("trouble with NATS", url=self._nats_url, cause=describe(error))
