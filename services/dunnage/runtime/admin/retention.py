"""Keeps the log bounded: makes checkpoints, and drops the facts that are behind one and no longer wanted.

A checkpoint is the one before it with the log folded in, so it owes nothing to Redis or to a process's
memory. The log always starts at a checkpoint, and keeps what a durable consumer has yet to acknowledge.
"""

import asyncio
from collections.abc import Callable
from datetime import datetime, timedelta
from math import inf

from dunnage.files.storage.folds import Spool
from dunnage.runtime.base.settings import Retention
from dunnage.runtime.base.tasks import Interrupted, now
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.broker.reader import durable_consumers
from dunnage.runtime.broker.streams import API_SECONDS
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.checkpoints import Checkpoint

_LOOK_SECONDS = 1.0


async def keep_bounded(fleet: Fleet, logged: Callable[[], int]) -> None:
    """Runs for ever, beside the leading ledger. `logged` gives the revision that it has reached."""
    retention, kept = fleet.settings.retention, await fleet.checkpoints.listed()
    first, begun, holder = (await fleet.log.info()).state.first_seq, await _oldest_fact_time(fleet), None
    started = now()
    begun = begun and min(fleet.clock.from_nats(begun), started)
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        newest = kept[-1] if kept else None
        if _is_due(retention, newest, revision := logged(), begun or now(), started):
            kept.append(await _make_checkpoint(fleet, newest, revision))
        begun = begun or now()
        later = (checkpoint for checkpoint in kept if checkpoint.revision > first)
        expired = [base for base in later if _is_expired(retention, base, logged(), started)]
        if not expired:
            continue
        unread, reader = await _first_unread(fleet)
        if read := [checkpoint for checkpoint in expired if checkpoint.revision <= unread]:
            kept, first, holder = await fleet.checkpoints.trim_to(read[-1]), read[-1].revision, None
        elif holder != (holder := reader):
            log.warning("the log is kept for a consumer that is behind", consumer=reader, revision=unread)


async def _oldest_fact_time(fleet: Fleet) -> datetime | None:
    state, jetstream = (await fleet.log.info()).state, fleet.nats.jetstream(timeout=API_SECONDS)
    return (await jetstream.get_msg(fleet.log.stream, state.first_seq)).time if state.messages else None


async def _first_unread(fleet: Fleet) -> tuple[float, str | None]:
    """Return the first revision that a durable consumer may not have acknowledged, and that consumer."""
    behind = [
        (consumer.ack_floor.stream_seq + 1 if consumer and consumer.ack_floor else 0, name)
        for name, consumer in (await durable_consumers(fleet.nats, fleet.log.stream)).items()
        if consumer is None or consumer.num_pending or consumer.num_ack_pending
    ]
    return min(behind, default=(inf, None))


async def _make_checkpoint(fleet: Fleet, newest: Checkpoint | None, revision: int) -> Checkpoint:
    encoded = await fleet.checkpoints.fill(Spool(), newest) if newest else Spool()
    tip = await fleet.history.advance(encoded, revision)
    if newest and not await fleet.log.holds(newest.tip):
        raise Interrupted(f"the checkpoint at revision {newest.revision} is no longer of this log")
    return await fleet.checkpoints.save(encoded, tip)


def _is_due(
    retention: Retention, newest: Checkpoint | None, revision: int, begun: datetime, started: datetime
) -> bool:
    """A checkpoint waits for as many facts as it has records, so that it costs no more than they did."""
    covered, records, at = (newest.revision, newest.records, newest.at) if newest else (0, 0, begun)
    if revision - covered >= max(min(retention.checkpoint_every, retention.facts), records):
        return True
    return revision > covered and _age(at, started) > retention.age / 4


def _age(at: datetime, started: datetime) -> timedelta:
    """A time in the future comes from a clock that was ahead, and counts as this ledger's start."""
    return now() - (at if at <= now() else started)


def _is_expired(retention: Retention, checkpoint: Checkpoint, revision: int, started: datetime) -> bool:
    return revision - checkpoint.revision >= retention.facts or _age(checkpoint.at, started) >= retention.age
