"""Keeping asyncio tasks alive, and ending them for certain."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import nats.errors
import redis.exceptions

from dunnage.runtime.telemetry import log


class Interrupted(Exception):
    """Work cannot go on for now, for a reason that is no fault in the program."""


# What a server's absence or trouble looks like.
OUTAGES = (Interrupted, nats.errors.Error, redis.exceptions.RedisError, OSError, TimeoutError)
_MAX_PAUSE = 2.0


def now() -> datetime:
    return datetime.now(UTC)


def first_cause(error: BaseException) -> BaseException:
    """The error itself, out of the groups that tasks wrap it in."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def describe(error: BaseException) -> str:
    return str(error) or type(error).__name__


async def wait(event: asyncio.Event, seconds: float) -> bool:
    """Whether the event is set within the time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def persist(what: str, work: Callable[[], Awaitable[object]]) -> None:
    """Run `work` until it returns, starting it again after each failure."""
    clock, pause = asyncio.get_running_loop().time, 0.0
    while True:
        began = clock()
        try:
            await work()
            return
        except Exception as error:  # noqa: BLE001 - logged, and one fault must not end other fleets' work
            cause = first_cause(error)
            if isinstance(cause, OUTAGES):
                log.warning(f"{what} was interrupted and will start again", cause=describe(cause))
            else:
                log.exception(f"{what} failed and will start again")
        pause = 0.05 if clock() - began > 2 * _MAX_PAUSE else min(pause * 2 + 0.05, _MAX_PAUSE)
        await asyncio.sleep(pause)


@asynccontextmanager
async def alongside(*works: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run tasks for as long as the block does. If one fails, the block is cancelled."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in works]
        try:
            yield
        finally:
            await end(*tasks)


async def end(*tasks: asyncio.Task[Any]) -> None:
    """Cancel until it takes, because a library's `wait_for` can swallow one cancellation."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=1)
