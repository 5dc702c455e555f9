"""Tracks the requests that a worker is answering, so that a process which stops can answer them first."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from math import inf
from typing import Any

from dunnage.runtime.base.tasks import end

_AT_ONCE = 1024
_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.02


class Requests:
    def __init__(self) -> None:
        self._limits: set[asyncio.Timeout] = set()
        self._deadline = inf
        self._tasks: set[asyncio.Task[None]] = set()
        self._room = asyncio.Semaphore(_AT_ONCE)
        # This is held while a request's decision is on its way to the log, so that it is not made twice.
        self.deciding = asyncio.Lock()

    async def start(self, answer: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Answer in a task of its own, once fewer than the limit are under way."""
        await self._room.acquire()
        self._tasks.add(task := asyncio.create_task(answer()))
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._room.release()

    async def abandon(self) -> None:
        await end(*self._tasks)

    @asynccontextmanager
    async def answering(self, seconds: float) -> AsyncIterator[None]:
        """Limit the time for one request. The limit comes earlier if the process is stopping."""
        deadline = min(asyncio.get_running_loop().time() + seconds, self._deadline)
        async with asyncio.timeout_at(deadline) as limit:
            self._limits.add(limit)
            try:
                yield
            finally:
                self._limits.remove(limit)

    async def finish(self) -> None:
        """Wait until the requests under way are answered, which they get a short time for."""
        self._deadline = asyncio.get_running_loop().time() + _GRACE_SECONDS
        for limit in self._limits:
            if not limit.expired():
                limit.reschedule(min(limit.when() or inf, self._deadline))
        # A request may be on its way to its handler, and a reply on its way out.
        while True:
            busy = bool(self._limits)
            await asyncio.sleep(_POLL_SECONDS)
            if not (busy or self._limits):
                return
