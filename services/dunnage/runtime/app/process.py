"""Runs one process's workers for all of its fleets, and its HTTP server.

With several fleets, each has a thread, an event loop and connections of its own, so that a long planning pass
or a blocked plug-in in one does not stop the others. Nothing mutable is shared between them. The worker that
has routes stays with the HTTP server, on mirrors of its own.
"""

import asyncio
import gc
import socket
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import Any, TypeVar

import uvloop

from dunnage.runtime.app.application import Application, FleetWiring, Worker
from dunnage.runtime.app.web import serving
from dunnage.runtime.base.tasks import shielded, task_group
from dunnage.runtime.broker.endpoints import Endpoints

T = TypeVar("T")
_ANSWER_SECONDS = 5.0
# At Python's own setting, the collector goes over each batch of facts many times before it is dropped.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class _FleetThread:
    """Runs one fleet's application in a thread of its own."""

    def __init__(self, fleet: str, application: Application) -> None:
        self._fleet, self._application = fleet, application
        self._loop: asyncio.AbstractEventLoop | None = None

    async def run(self) -> None:
        stop, ended = Future[None](), Future[None]()
        ended.set_running_or_notify_cancel()

        async def work() -> None:
            self._loop = asyncio.get_running_loop()
            try:
                async with task_group(self._application.run()):
                    await asyncio.wrap_future(stop)
            finally:
                self._loop = None

        def main() -> None:
            try:
                ended.set_result(uvloop.run(work()))
            except BaseException as error:  # noqa: BLE001 - raised in the main thread
                ended.set_exception(error)

        # The thread is a daemon, so that a fleet which is stuck cannot keep the process from ending.
        thread = Thread(target=main, name=self._fleet, daemon=True)
        thread.start()
        try:
            await asyncio.wrap_future(ended)
        finally:
            if not stop.done():
                stop.set_result(None)
            await shielded(asyncio.to_thread(thread.join, _ANSWER_SECONDS))

    async def unready(self, fleet: str | None, redis: bool) -> str | None:
        if fleet not in (None, self._fleet):
            return None
        question = partial(self._application.unready, fleet, redis)
        return await self._ask(question, f"the fleet {self._fleet} is starting or busy")

    async def wind_down(self) -> None:
        await self._ask(self._application.wind_down, None)

    async def _ask(self, question: Callable[[], Coroutine[Any, Any, T]], otherwise: T) -> T:
        if loop := self._loop:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(question(), loop))
        return otherwise


class Process:
    def __init__(
        self, endpoints: Endpoints, fleets: Mapping[str, FleetWiring], workers: Mapping[str, Worker]
    ) -> None:
        self._site = next((worker.site for worker in workers.values() if worker.site), None)
        self._names = frozenset(fleets)
        here = {name: worker for name, worker in workers.items() if worker.site or len(fleets) == 1}
        threaded = {name: worker for name, worker in workers.items() if name not in here}
        # What runs on the caller's event loop. With one fleet, that is everything.
        self.main = Application(endpoints, fleets, here) if here else None
        self._parts: list[Application | _FleetThread] = [self.main] if self.main else []
        for name, wiring in fleets.items() if threaded else ():
            self._parts.append(_FleetThread(name, Application(endpoints, {name: wiring}, threaded)))

    async def run(self) -> None:
        """Work until cancelled."""
        async with task_group(*(part.run() for part in self._parts)):
            await asyncio.Event().wait()

    async def serve(self, listener: socket.socket) -> None:
        """Work until cancelled, and serve HTTP. The routes answer even while NATS cannot be reached."""
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        async with serving(listener, self.unready, self._site):
            await self.run()

    async def unready(self, fleet: str | None = None, redis: bool = True) -> str | None:
        """Return why the process cannot work for one fleet, or for all. Redis counts only with `redis`."""
        if fleet is not None and fleet not in self._names:
            return "this process serves no such fleet"
        reasons = await asyncio.gather(*(part.unready(fleet, redis) for part in self._parts))
        return next(filter(None, reasons), None)

    async def wind_down(self) -> None:
        """Take no more requests, and answer those that have come. Call this before cancelling `run`."""
        await asyncio.gather(*(part.wind_down() for part in self._parts))
