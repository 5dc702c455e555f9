"""Keeps the log bounded: makes checkpoints, and drops the facts that are behind one and no longer wanted.

A checkpoint is the one before it with the log folded in, so it owes nothing to Redis or to a process's
memory. The log always starts at a checkpoint, and keeps what a durable consumer has yet to acknowledge.
"""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from dunnage.files.storage.spool import Spool
from dunnage.runtime.base.settings import Retention
from dunnage.runtime.base.tasks import Interrupted, now
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.checkpoints import Checkpoint

_LOOK_SECONDS = 1.0


async def keep_bounded(fleet: Fleet, logged: Callable[[], int]) -> None:
    """Runs for ever, beside the leading ledger. `logged` gives the revision that it has reached."""
    retention, kept = fleet.settings.retention, await fleet.checkpoints.listed()
    first, begun, holder = (await fleet.log.info()).state.first_seq, await fleet.log.begun_at(), None
    started = now()
    begun = begun and min(fleet.clock.from_nats(begun), started)
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        newest = kept[-1] if kept else None
        if _is_due(retention, newest, revision := logged(), begun or now(), started):
            kept.append(await _make_checkpoint(fleet, newest, revision))
        begun = begun or now()
        if spent := [one for one in _spent(retention, kept, logged(), started) if one.revision > first]:
            unread, reader = await fleet.log.first_unread()
            if unread < spent[0].revision:
                if holder != (holder := reader):
                    log.warning(
                        "the log is kept for a consumer that is behind", consumer=reader, revision=unread
                    )
                continue
            base = [one for one in spent if one.revision <= unread][-1]
            kept, first, holder = await fleet.checkpoints.trim_to(base), base.revision, None


async def _make_checkpoint(fleet: Fleet, newest: Checkpoint | None, revision: int) -> Checkpoint:
    image = await fleet.checkpoints.fill(Spool(), newest) if newest else Spool()
    tip = await fleet.history.advance(image, revision)
    if newest and not await fleet.log.holds(newest.tip):
        raise Interrupted(f"the checkpoint at revision {newest.revision} is no longer of this log")
    return await fleet.checkpoints.save(image, tip, fleet.replicas)


def _is_due(
    retention: Retention, newest: Checkpoint | None, revision: int, begun: datetime, started: datetime
) -> bool:
    """Never for fewer facts than it has records, so that checkpoints cost no more than the log does."""
    covered, records, at = (newest.revision, newest.records, newest.at) if newest else (0, 0, begun)
    if revision - covered >= max(min(retention.checkpoint_every, retention.facts), records):
        return True
    return revision > covered and _age(at, started) > retention.age / 4


def _age(at: datetime, started: datetime) -> timedelta:
    """What was dated by a clock that was ahead is at least as old as this run."""
    return now() - (at if at <= now() else started)


def _spent(
    retention: Retention, kept: Sequence[Checkpoint], revision: int, started: datetime
) -> list[Checkpoint]:
    return [
        one
        for one in kept
        if revision - one.revision >= retention.facts or _age(one.at, started) >= retention.age
    ]
