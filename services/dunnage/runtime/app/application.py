"""Runs workers for some fleets as one FastStream application, on one event loop.

Each worker of each fleet is a task of its own, and is started again whenever it fails. So an outage of a
server, or a fault in one worker, does not end the process.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import structlog
from faststream import FastStream
from faststream.nats import NatsBroker
from faststream.nats.security import NatsCredentials, NatsSecurity, NatsToken, NatsUserPassword
from nats.aio.client import Client

from dunnage.files.storage.formats import NewerFormat
from dunnage.runtime.app.web import Site
from dunnage.runtime.base.settings import FleetSettings
from dunnage.runtime.base.tasks import OUTAGES, Interrupted, describe, shielded, supervise, task_group
from dunnage.runtime.base.telemetry import RESTARTS, log
from dunnage.runtime.broker.endpoints import Endpoints
from dunnage.runtime.broker.log_identity import Damaged
from dunnage.runtime.broker.majority import stay_with_majority
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.fleet.damage import keep_copies
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.ports import Platform
from dunnage.runtime.metrics import worker_metrics
from dunnage.runtime.metrics.health import send_heartbeats
from dunnage.runtime.metrics.scraping import Sample, exporting

_PROBE_SECONDS = 2
# Each step of closing has this long. It is more than NATS's client gets to flush, to finish and to drain.
_CLOSING_SECONDS = 6
# These jobs start at once. All others wait until the process has the fleet's time.
_WITHOUT_CLOCK = ("mirror", "api")
# A platform imports its SDK when it is built, and threads that import at once can see half a module.
_BUILDING = Lock()


@dataclass(frozen=True, slots=True)
class Worker:
    """Tells the application how to run one kind of worker."""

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
    """A fleet's settings, and a function that builds its platform."""

    settings: FleetSettings
    platform: Callable[[Client], Platform]


class Application:
    def __init__(
        self, endpoints: Endpoints, fleets: Mapping[str, FleetWiring], workers: Mapping[str, Worker]
    ) -> None:
        self.fleets: dict[str, Fleet] = {}
        self._endpoints, self._wirings, self._workers = endpoints, fleets, workers
        self._contexts: list[FleetContext] = []
        # The subscribers that take requests. Those for peers and clocks come later, and go on to the end.
        self._request_subscribers: list[Any] = []
        self._nats: Client | None = None
        self._closed, self._stopping = asyncio.Event(), False
        self._redis = endpoints.open_redis()
        self._broker = NatsBroker(
            endpoints.nats_servers,
            name="dunnage",
            security=_security(endpoints.nats_login()),
            max_reconnect_attempts=-1,
            reconnect_time_wait=1,
            ping_interval=2,
            max_outstanding_pings=3,
            error_cb=self._report,
            closed_cb=self._note_closed,
            drain_timeout=2,
            graceful_timeout=2,
            apply_types=False,
            logger=None,
        )

    async def run(self) -> None:
        """Work until cancelled. Raises `Interrupted` if NATS ends the connection for good."""
        with ExitStack() as exports:
            for name in self._wirings:
                exports.enter_context(exporting(name, partial(self._worker_samples, name)))
            await self._work()

    async def _worker_samples(self, name: str) -> list[Sample]:
        if fleet := self.fleets.get(name):
            contexts = [context for context in self._contexts if context.fleet is fleet]
            return await worker_metrics.of_workers(fleet, contexts)
        modes = self._wirings[name].settings.modes
        return worker_metrics.unconnected((worker, modes.of(worker)) for worker in self._workers)

    async def _work(self) -> None:
        nats = await self._broker.connect()
        application = FastStream(self._broker, logger=None)
        try:
            jobs = [job for name in self._wirings for job in self._jobs(name, nats)]
            jobs.append(partial(stay_with_majority, nats, self._writes))
            self._request_subscribers = self._broker.subscribers
            await application.start()
            async with task_group(*(job() for job in jobs)):
                self._nats = nats
                await self._closed.wait()
                raise Interrupted(f"NATS has closed the connection: {nats.last_error}")
        finally:
            self._nats = None
            # A cancellation is repeated until the task has ended, and would cut each slow step short.
            await shielded(self._close(application, nats))

    async def _close(self, application: FastStream, nats: Client) -> None:
        steps: list[Callable[[], Awaitable[object]]] = [partial(_disconnect, application, nats)]
        steps += (context.requests.abandon for context in self._contexts)
        steps.append(self._redis.aclose)
        steps += (close for fleet in self.fleets.values() for close in fleet.platform.closers)
        for step in steps:
            with suppress(*OUTAGES):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    await step()

    def _writes(self) -> int:
        """Count the clock readings, each of which stores a message and so shows that NATS works."""
        return sum(fleet.timekeeper.readings for fleet in self.fleets.values())

    async def unready(self, fleet: str | None, redis: bool) -> str | None:
        """Return why the workers of one fleet, or of all, cannot work. Returns None if they can."""
        if self._stopping:
            return "the process is stopping"
        if self._nats is None or not self._nats.is_connected:
            return "not connected to NATS"
        fleets = [known for known in self.fleets.values() if fleet in (None, known.name)]
        if problem := await _probe("NATS", [known.log.check for known in fleets]):
            return problem
        for context in self._contexts:
            if context.fleet in fleets and not (context.ready() and context.fleet.timekeeper.is_set.is_set()):
                return f"the {context.worker} of the fleet {context.fleet.name} is starting"
        return await _probe("Redis", [known.snapshot.check for known in fleets]) if redis else None

    async def wind_down(self) -> None:
        """Take no more requests, and answer those that have come."""
        self._stopping = True
        if self._nats and self._nats.is_connected:
            with suppress(*OUTAGES):
                async with asyncio.timeout(1):
                    for subscriber in self._request_subscribers:
                        await subscriber.subscription.drain()
        await asyncio.gather(*(context.requests.finish() for context in self._contexts))

    def _jobs(self, name: str, nats: Client) -> list[Callable[[], Any]]:
        """Set a fleet up, and return the tasks to run for it."""
        wiring, replicas = self._wirings[name], self._endpoints.nats.replicas
        with _BUILDING:
            platform = wiring.platform(nats)
        fleet = Fleet(name, nats, self._redis, wiring.settings, platform, replicas)
        self.fleets[name], fleet.broker = fleet, self._broker
        works: dict[str, Callable[[], Awaitable[None]]] = {}
        if any(worker.mirrors(fleet.platform) for worker in self._workers.values()):
            works["mirror"] = fleet.mirror.follow
        for worker_name, worker in self._workers.items():
            context = FleetContext(fleet, worker_name)
            if worker.subscribe:
                worker.subscribe(self._broker, context)
            self._contexts.append(context)
            works[worker_name] = partial(context.work, worker.run)
        contexts = [context for context in self._contexts if context.fleet is fleet]
        # These go on while the log is closed.
        upkeep = {
            "clock": partial(fleet.timekeeper.keep, self._broker),
            "heartbeat": partial(send_heartbeats, fleet, contexts),
            "rescuer": partial(keep_copies, fleet, lambda: (context.mirror for context in contexts)),
        }
        works = {job: partial(_when_ready, fleet, job, work) for job, work in works.items()}
        return [partial(_supervise, fleet, job, work) for job, work in (works | upkeep).items()]

    async def _report(self, error: Exception) -> None:
        log.warning("trouble with NATS", url=self._endpoints.nats_place, cause=describe(error))

    async def _note_closed(self) -> None:
        self._closed.set()


async def _when_ready(fleet: Fleet, name: str, work: Callable[[], Awaitable[None]]) -> None:
    await fleet.ensure_streams()
    if name not in _WITHOUT_CLOCK:
        await fleet.timekeeper.is_set.wait()
    await work()


async def _supervise(fleet: Fleet, name: str, work: Callable[[], Awaitable[None]]) -> None:
    fleet.clock.use()
    structlog.contextvars.bind_contextvars(fleet=fleet.name, worker=name)
    for cause in ("outage", "fault"):
        RESTARTS.labels(fleet.name, name, cause)
    await supervise(f"the {name}", work)


async def _disconnect(application: FastStream, nats: Client) -> None:
    """Close the connection. FastStream drains it first, which is of use only if NATS answers."""
    answering = False
    with suppress(*OUTAGES):
        if nats.is_connected:
            await nats.flush(1)
            answering = True
    for step in (application.stop, nats.close) if answering else (nats.close, application.stop):
        try:
            await step()
        except* OUTAGES:
            pass


async def _probe(server: str, checks: list[Callable[[], Awaitable[None]]]) -> str | None:
    """Run a server's checks, and return what is wrong with it, if anything."""
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            for check in checks:
                await check()
    except Damaged as error:
        return str(error)
    except NewerFormat as error:
        return f"in {server}, {error}"
    except OUTAGES:
        return f"{server} does not answer"
    return None


def _security(login: dict[str, Any]) -> NatsSecurity:
    tls = {"ssl_context": login["tls"]}
    if "user" in login:
        return NatsUserPassword(login["user"], login["password"], **tls)
    if "token" in login:
        return NatsToken(login["token"], **tls)
    if "user_credentials" in login:
        return NatsCredentials(login["user_credentials"], **tls)
    return NatsSecurity(**tls)
