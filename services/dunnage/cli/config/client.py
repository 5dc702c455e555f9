"""Connects a command to a running fleet."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import uvloop
from nats.js.errors import NotFoundError

from dunnage.cli.base.errors import Failure
from dunnage.cli.config.settings import read_settings
from dunnage.engine.state import State
from dunnage.runtime.base.clock import Clock
from dunnage.runtime.base.tasks import OUTAGES, describe
from dunnage.runtime.base.telemetry import configure_logging
from dunnage.runtime.fleet.handles import Fleet, visit
from dunnage_schemas.base import Schema
from dunnage_schemas.proposals import Verdict

T = TypeVar("T")

LEDGER_SECONDS = 20.0


def with_fleet(config: Path | None, name: str | None, work: Callable[[Fleet], Awaitable[T]]) -> T:
    """Connects to the fleet, runs `work` and returns its result. An outage becomes a `Failure`."""
    configure_logging(logging.WARNING)
    settings = read_settings(config)
    name, endpoints = settings.choose(name), settings.endpoints()

    async def connected() -> tuple[T, Clock]:
        async with visit(name, endpoints) as fleet:
            await fleet.timekeeper.follow("any")
            fleet.clock.use()
            return await work(fleet), fleet.clock

    try:
        result, clock = uvloop.run(connected())
    except NotFoundError:
        raise Failure(f"NATS has no fleet {name!r}; `dunnage up` or `dunnage run` creates it") from None
    except OUTAGES as error:
        raise Failure(describe(error)) from None
    clock.use()
    return result


def current_state(config: Path | None, name: str | None) -> State:
    """Returns the snapshot's state, with whatever the log holds beyond it."""
    return with_fleet(config, name, lambda fleet: fleet.mirror.catch_up())


@asynccontextmanager
async def within(seconds: float, otherwise: str) -> AsyncIterator[None]:
    """Fails with the message `otherwise` if the block takes longer than `seconds`."""
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except TimeoutError:
        if limit.expired():
            raise Failure(otherwise) from None
        raise


async def reach_ledger(fleet: Fleet, seconds: float) -> None:
    """Checks that a ledger answers before anything is sent, so that no event takes effect by surprise."""
    silence = f"no ledger answers for the fleet {fleet.name!r}, so nothing was sent"
    async with within(seconds, f"{silence}; start `dunnage up` or `dunnage run`"):
        await fleet.ledger.judged()


async def logged(fleet: Fleet, sequences: Sequence[int], seconds: float) -> Verdict:
    """Waits until the ledger has judged the inbox's events at `sequences`, and returns its verdict."""
    async with within(seconds, "the ledger stopped answering; what was sent takes effect when it is back"):
        return await fleet.ledger.judged(sequences)


async def request(fleet: Fleet, event: Schema, refused: str) -> State:
    """Publishes an event, and returns the state once it is logged. `refused` starts a refusal's message."""
    await reach_ledger(fleet, LEDGER_SECONDS)
    verdict = await logged(fleet, await fleet.inbox.publish([event]), LEDGER_SECONDS)
    for reason in verdict.refused_events.values():
        raise Failure(f"{refused}: {reason}")
    return await fleet.mirror.catch_up()
