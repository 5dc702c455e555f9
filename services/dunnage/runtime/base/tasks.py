"""Restarts asyncio tasks that fail, and cancels them reliably."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Any

import nats.errors
import redis.exceptions
from structlog.contextvars import get_contextvars

from dunnage.files.storage.formats import NewerFormat
from dunnage.runtime.base import log_context
from dunnage.runtime.base.backoff import Backoff
from dunnage.runtime.base.clock import IN_USE
from dunnage.runtime.base.telemetry import RESTARTS, log


class Interrupted(Exception):
    """Work cannot go on for now, for a reason that is no fault in the program."""


# These errors mean that a server is away or in trouble, and not that the program is at fault.
REDIS_OUTAGES = (redis.exceptions.RedisError, redis.exceptions.RedisClusterException)
OUTAGES = (Interrupted, NewerFormat, nats.errors.Error, *REDIS_OUTAGES, OSError, TimeoutError)
# Work that ran for this long before it failed starts again after the shortest pause.
_HEALTHY_SECONDS = 4.0
_REMINDER_SECONDS = 60
_CANCEL_AGAIN_SECONDS = 0.5


def now() -> datetime:
    """Return the time of the fleet that this task works for. It does not jump with the host's clock."""
    return IN_USE.get().now()


def describe(error: BaseException) -> str:
    """Return an error's text for a log line or a message."""
    if isinstance(error, redis.exceptions.MovedError):
        return "this Redis is a cluster, so its address must start with redis+cluster://"
    return str(error) or type(error).__name__


async def wait(event: asyncio.Event, seconds: float) -> bool:
    """Wait for an event for at most `seconds`, and return whether it is set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def supervise(what: str, work: Callable[[], Awaitable[object]]) -> None:
    """Run `work` until it returns, starting it again after each failure.

    An outage that goes on is logged once a minute, and whenever its cause changes.
    """
    clock, backoff, logged, logged_at = asyncio.get_running_loop().time, Backoff(0.05, 1.0), None, 0.0
    while True:
        began = clock()
        try:
            await work()
            return
        except Exception as error:  # noqa: BLE001 - logged, and one fault must not end other fleets' work
            outage, owner = isinstance(error, OUTAGES), get_contextvars()
            if "worker" in owner:
                RESTARTS.labels(owner["fleet"], owner["worker"], "outage" if outage else "fault").inc()
            if not outage:
                log.exception(f"{what} failed and will start again")
            elif describe(error) != logged or clock() - logged_at > _REMINDER_SECONDS:
                logged, logged_at = describe(error), clock()
                log.warning(f"{what} was interrupted and will start again", cause=logged)
        log_context.follow_none()
        if clock() - began > _HEALTHY_SECONDS:
            backoff.reset()
        await asyncio.sleep(backoff.next_pause())


@asynccontextmanager
async def task_group(*works: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run tasks for as long as the block does. If one fails, the block is cancelled and its error raised.

    Unlike `asyncio.TaskGroup`, this repeats a cancellation until it works, since nats-py can swallow one.
    """
    block, tasks = asyncio.current_task(), [asyncio.create_task(work) for work in works]
    assert block is not None
    cancels, earlier = 0, block.cancelling()

    def failure() -> BaseException | None:
        errors = (task.exception() for task in tasks if task.done() and not task.cancelled())
        return next(filter(None, errors), None)

    async def cancel_on_failure() -> None:
        nonlocal cancels
        if tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        while failure():
            cancels += block.cancel()
            await asyncio.sleep(_CANCEL_AGAIN_SECONDS)

    supervisor = asyncio.create_task(cancel_on_failure())
    try:
        yield
    except asyncio.CancelledError:
        if not cancels or block.cancelling() > earlier + cancels:
            raise
    finally:
        for _ in range(cancels):
            block.uncancel()
        await end(supervisor, *tasks)
        error = failure()
    if cancels and error:
        raise error


async def end(*tasks: asyncio.Task[Any]) -> None:
    """Cancel tasks until they have ended, also if the caller is cancelled meanwhile."""
    interruption = None
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        try:
            await asyncio.wait(running, timeout=_CANCEL_AGAIN_SECONDS)
        except asyncio.CancelledError as cancelled:
            interruption = cancelled
    if interruption:
        raise interruption


async def shielded(work: Awaitable[object]) -> None:
    """Finish some tidying up, however often the caller is cancelled meanwhile."""
    task = asyncio.ensure_future(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    task.result()
