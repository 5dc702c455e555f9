"""Checks a fleet's log and inbox against everything else that knows of them.

A follower checks its own copy as it reads. The leading ledger runs these checks before its first fact and
from time to time, and `status` runs them too. Whoever finds damage closes the log, which stops every process
until `dunnage recover` has run.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from time import monotonic

from dunnage.files.storage.folds import EncodedState
from dunnage.runtime.base.tasks import REDIS_OUTAGES
from dunnage.runtime.broker.log_identity import has_identity, is_superseded, label_of, lost_end
from dunnage.runtime.broker.reader import last_delivered
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.inbox import Judged
from dunnage.runtime.store.mirror import Mirror

_REDIS_SECONDS = 2
_LOOK_SECONDS = 1
_CHECK_SECONDS = 60


async def keep_checking_log(fleet: Fleet) -> None:
    """The whole check is made every minute, and at once when facts have left the log."""
    checked, checked_at = None, 0.0
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        stored = (await fleet.log.info()).state
        dropped = stored.last_seq - stored.messages
        if dropped != checked or monotonic() - checked_at > _CHECK_SECONDS:
            await check_log(fleet)
            checked, checked_at = dropped, monotonic()


async def stop_when_damaged(fleet: Fleet) -> None:
    """Raise `Damaged` once the log is, to stop work that reads no mirror and so would not notice.

    The process's heartbeat reads the log's label every second.
    """
    while not (damage := fleet.log.damage):
        await asyncio.sleep(_LOOK_SECONDS)
    raise damage


async def keep_copies(fleet: Fleet, mirrors: Callable[[], Iterable[Mirror]]) -> None:
    """While the log is damaged, store a process's state as a checkpoint if it is the newest copy left."""
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if fleet.log.damage:
            await _keep_copy(fleet, max(mirrors(), key=lambda mirror: mirror.tip.revision))


async def _keep_copy(fleet: Fleet, mirror: Mirror) -> None:
    tip, kept = mirror.tip, [checkpoint.revision for checkpoint in await fleet.checkpoints.stored()]
    with suppress(*REDIS_OUTAGES):
        kept.append(await fleet.snapshot.whole_revision())
    if tip.revision <= max(kept, default=0) or is_superseded(tip, fleet.log.label):
        return
    if await fleet.log.holds(tip) and not await fleet.checkpoints.gap():
        return
    # A ledger's state is ahead of its tip while it waits for an append.
    if (mirror.tip, mirror.state.revision) == (tip, tip.revision):
        await fleet.checkpoints.save(EncodedState.of(mirror.state), tip)


async def check_log(fleet: Fleet) -> None:
    """Raises `Damaged`. Redis is passed over if it does not answer, and is checked before it is written."""
    await fleet.log.require_open()
    tip = Tip()
    with suppress(TimeoutError, *REDIS_OUTAGES):
        async with asyncio.timeout(_REDIS_SECONDS):
            tip = await fleet.snapshot.tip()
    if await fleet.log.verify_holds(tip, "Redis"):
        await fleet.snapshot.save_if_only_copy(tip, fleet.log, fleet.checkpoints)
    await fleet.checkpoints.check()
    await fleet.log.stop_if(partial(_log_loss, fleet))


async def _log_loss(fleet: Fleet) -> str | None:
    """Say whether the inbox or a consumer is ahead of the log. The log is read last, since it only grows."""
    trimmed = (await fleet.inbox.info()).state.first_seq > 1
    delivered, consumer = await last_delivered(fleet.nats, fleet.log.stream)
    info = await fleet.log.info()
    if trimmed and not info.state.last_seq and not label_of(info.config).restored:
        return "the log was deleted: it is empty, although events have been judged"
    if delivered > info.state.last_seq:
        return lost_end(info.state.last_seq, f"the consumer {consumer}", delivered)
    return None


async def check_inbox(fleet: Fleet, mirror: Mirror, last: Judged | None = None) -> None:
    """Raises `Damaged`. `last` is the last event that was judged, for a caller that knows it."""

    async def find_loss() -> str | None:
        state = await mirror.catch_up()
        identity, position = state.status.inbox, state.inbox
        # A format 1 ledger or `restore` may have left the log at a position in an inbox that is gone.
        if not (identity and has_identity(mirror.tip)):
            return None
        loss = await _inbox_loss(fleet, identity, position, last or await fleet.log.last_judged())
        # Another ledger may have gone on meanwhile, and trimmed what it judged.
        return loss if loss and await fleet.log.last_revision() == mirror.tip.revision else None

    await fleet.log.stop_if(find_loss)


async def _inbox_loss(fleet: Fleet, identity: str, position: int, last: Judged | None) -> str | None:
    """Say what the inbox has lost, given the identity, position and last event that the log has for it."""
    info = await fleet.inbox.info()
    stored = info.state
    if identity != (info.config.description or ""):
        return "the inbox was deleted or replaced, with any events that were yet to be judged"
    if position > stored.last_seq:
        return f"the inbox has lost its end: it stops at {stored.last_seq}, and {position} events were judged"
    if last is None:
        return None
    if await fleet.inbox.has_replaced(last):
        return f"the inbox has lost events, and has given the sequence {last.sequence} to another"
    # An operator's own limit on age may take events that changed nothing, and so left no fact.
    if stored.first_seq > position + 1 and not info.config.max_age:
        return f"the inbox was purged of the events from {position + 1} on, which were yet to be judged"
    return None
