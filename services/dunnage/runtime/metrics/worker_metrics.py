"""Gauges of how the workers fare: whether they are ready, and how far each reader is behind the log."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from dunnage.runtime.base.tasks import OUTAGES
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.metrics.scraping import Gauge, Sample
from dunnage.runtime.store.mirror import Mirror

T = TypeVar("T")
_ANSWER_SECONDS = 2

_READY = Gauge("dunnage_worker_ready", "1 while a worker works or stands by, having caught up.")
_SERVER_UP = Gauge("dunnage_server_up", "1 if the server answered this process during the scrape.")
_DAMAGED = Gauge(
    "dunnage_storage_damaged", "1 while the fleet is stopped, because NATS has lost some of its data."
)
_MIRROR_LAG = Gauge("dunnage_mirror_lag_facts", "Logged facts that a worker's mirror has yet to fold.")
_REDIS_LAG = Gauge("dunnage_redis_lag_facts", "Logged facts that Redis does not reflect yet.")
_BACKLOG = Gauge("dunnage_inbox_backlog_events", "Stored events that the ledger has yet to judge.")
_SKEW = Gauge(
    "dunnage_clock_skew_seconds", "How far the host's clock, or NATS's, is ahead of the fleet's time."
)
_LOG_BYTES = Gauge("dunnage_log_bytes", "The size of the log's stream.")


def unconnected(modes: Iterable[tuple[str, str]]) -> list[Sample]:
    """Return the gauges of a process that has not reached NATS, given each worker with its mode."""
    return [_SERVER_UP(0, server="nats"), *(_READY(0, worker=worker, mode=mode) for worker, mode in modes)]


async def of_workers(fleet: Fleet, contexts: Sequence[FleetContext]) -> list[Sample]:
    end, stored = await asyncio.gather(
        _or_none(fleet.log.last_revision()), _or_none(fleet.snapshot.revision())
    )
    samples = [_SERVER_UP(end is not None, server="nats"), _SERVER_UP(stored is not None, server="redis")]
    samples += (_SKEW(seconds, clock=clock) for clock, seconds in fleet.clock.skews().items())
    samples.append(_DAMAGED(bool(fleet.log.label.damage)))
    for context in contexts:
        samples.append(_READY(end is not None and context.ready(), worker=context.worker, mode=context.mode))
        # A worker that needs no mirror has none loaded.
        if end is not None and (folded := context.mirror.tip.revision):
            samples.append(_MIRROR_LAG(max(0, end - folded), worker=context.worker))
    return samples


async def of_ledger(fleet: Fleet, mirror: Mirror) -> list[Sample]:
    """Return the gauges of the leading ledger, which alone knows how far the inbox is judged."""
    inbox, log, stored = await asyncio.gather(
        _or_none(fleet.inbox.info()), _or_none(fleet.log.info()), _or_none(fleet.snapshot.revision())
    )
    samples = []
    if inbox:
        samples.append(_BACKLOG(max(0, min(inbox.state.messages, inbox.state.last_seq - mirror.state.inbox))))
    if log:
        samples.append(_LOG_BYTES(log.state.bytes))
    if log and stored is not None:
        samples.append(_REDIS_LAG(max(0, log.state.last_seq - stored)))
    return samples


async def _or_none(request: Awaitable[T]) -> T | None:
    """Return a server's answer, or None if it is away or slow."""
    with suppress(*OUTAGES):
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await request
    return None
