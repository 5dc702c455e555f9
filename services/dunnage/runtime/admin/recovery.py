"""Makes a damaged fleet whole again, from the best copy of its state that is left.

The log is closed throughout, so workers may keep running: they wait, and then load the new state. The copy
is stored as a checkpoint before anything is dropped, so a recovery that is broken off can be run again.
The log goes on above every revision that anyone is known to have seen, so no sequence is given out twice.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.structs import replace

from dunnage.engine.rules.judge import settle
from dunnage.files.storage.folds import EncodedState
from dunnage.runtime.admin import closed_log
from dunnage.runtime.broker import log_identity
from dunnage.runtime.broker.log_identity import Damaged, Label, identity_in, is_superseded, new_identity
from dunnage.runtime.broker.reader import durable_consumers, last_delivered, stored
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.damage import check_inbox, check_log
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.metrics.health import read_heartbeats
from dunnage.runtime.store.checkpoints import DamagedCheckpoint
from dunnage.runtime.store.inbox import ROUNDING, Judged
from dunnage.runtime.store.log import MissingFacts
from dunnage_schemas.facts import CURRENT, Changes, StatusChanged

# A reader that left no trace may have seen facts that no copy has.
_SPARE_REVISIONS = 1000
# Running workers notice a closed log within a second, and then put their own copies aside.
_WORKERS_SECONDS = 3


class Copy(NamedTuple):
    source: str
    encoded: EncodedState
    tip: Tip


class Recovery(NamedTuple):
    damage: str
    best: Copy
    # The highest revision that is known to have been logged.
    reached: int
    # Nothing of the log itself is lost, so it keeps its history.
    log_is_whole: bool


def no_copy() -> Copy:
    return Copy("the log", EncodedState(), Tip())


async def find_damage(fleet: Fleet) -> str | None:
    try:
        await fleet.ensure_streams()
        await check_log(fleet)
        await check_inbox(fleet, fleet.new_mirror())
    except Damaged as damaged:
        return damaged.cause
    return None


async def assess(fleet: Fleet, damage: str) -> Recovery:
    """Raises any of `REDIS_OUTAGES`, since Redis may have the best copy."""
    if await read_heartbeats(fleet):
        await asyncio.sleep(_WORKERS_SECONDS)
    info, best, tips = await fleet.log.info(), no_copy(), []
    async for copy in _copies(fleet):
        tips.append(copy.tip)
        if copy.tip.revision > best.tip.revision:
            best = copy
    tips += [await fleet.snapshot.tip(), *(checkpoint.tip for checkpoint in await fleet.checkpoints.stored())]
    tips = [tip for tip in tips if not is_superseded(tip, fleet.log.label)]
    delivered, _ = await last_delivered(fleet.nats, fleet.log.stream)
    reached = max([info.state.last_seq, delivered, *(tip.revision for tip in tips)])
    agreed = [await fleet.log.holds(tip) or not log_identity.contradiction(info, tip, "") for tip in tips]
    whole = all(agreed) and best.tip.revision == reached > 0 and not await fleet.checkpoints.gap()
    return Recovery(damage, best, reached, whole and await fleet.log.holds(best.tip))


async def _copies(fleet: Fleet) -> AsyncIterator[Copy]:
    """Yield each copy that can be read, advanced by the facts that the log still has after it."""
    encoded, tip, whole = await fleet.snapshot.contents()
    if whole and (copy := await _advanced(fleet, Copy("Redis", encoded, tip))):
        yield copy
    held = await fleet.checkpoints.listed()
    others = [checkpoint for checkpoint in await fleet.checkpoints.stored() if checkpoint not in held]
    for newest_first in (held[::-1], others[::-1]):
        for checkpoint in newest_first:
            with suppress(DamagedCheckpoint):
                encoded = await fleet.checkpoints.load(checkpoint)
                if copy := await _advanced(fleet, Copy("a checkpoint", encoded, checkpoint.tip)):
                    yield copy
                    break
    if not held and (copy := await _advanced(fleet, no_copy())):
        yield copy


async def _advanced(fleet: Fleet, copy: Copy) -> Copy | None:
    encoded, tip, log = copy.encoded, copy.tip, fleet.log
    state = (await log.info()).state
    if is_superseded(tip, log.label) and tip.revision:
        return None
    adjoins = state.first_seq == tip.revision + 1 and identity_in(tip) in ("", log.label.identity)
    if state.messages and (adjoins or (tip.revision and await log.holds(tip))):
        async with aclosing(fleet.history.facts(tip.revision, state.last_seq, encoded.inbox)) as facts:
            with suppress(MissingFacts):
                async for tip, event in facts:  # noqa: B007 - the last tip is kept
                    encoded.fold(event)
    try:
        encoded.state()
    except DecodeError:
        return None
    source = copy.source if tip == copy.tip or not copy.tip.revision else f"{copy.source} and the log"
    return Copy(source, encoded, tip)


async def recover(fleet: Fleet, recovery: Recovery) -> int:
    """Returns the revision at which the fleet goes on."""
    log, (_, encoded, tip) = fleet.log, recovery.best
    label, last = replace(log.label, damage=None), await log.last_judged()
    if not recovery.log_is_whole:
        if tip.revision and tip not in [checkpoint.tip for checkpoint in await fleet.checkpoints.stored()]:
            await fleet.checkpoints.save(encoded, tip)
        known = (label.identity, identity_in(tip), identity_in(await fleet.snapshot.tip()))
        label = Label(new_identity(known), restored=True)
        encoded.revision = recovery.reached + _SPARE_REVISIONS
        if await durable_consumers(fleet.nats, log.stream):
            # A purge leaves the stream's sequences, limits and consumers in place.
            await fleet.nats.jetstream().purge_stream(log.stream)
        else:
            await closed_log.create(fleet, encoded.revision, replace(log.label, damage=recovery.damage))
        tip = await closed_log.start_from(fleet, label, encoded)
    state = encoded.state()
    state.inbox = await _judged_in_inbox(fleet, state.status.inbox, state.inbox, last)
    # A watched fleet decides nothing until its platform has been listed again.
    status = replace(state.status, synced=False, inbox=(await fleet.inbox.info()).config.description or "")
    recovered = StatusChanged(reason="the fleet was recovered", changes=Changes(status={CURRENT: status}))
    tip = await closed_log.append_facts(fleet, label, tip.revision, settle(state, [recovered]))
    await closed_log.reopen(fleet, label)
    return tip.revision


async def _judged_in_inbox(fleet: Fleet, identity: str, position: int, last: Judged | None) -> int:
    """Return the sequence up to which the present inbox has been judged."""
    info = await fleet.inbox.info()
    if identity != (info.config.description or ""):
        return 0
    position = min(position, info.state.last_seq)
    if last:
        async for message in stored(fleet.nats, fleet.inbox.stream):
            if (event := Judged.of(message)).at > last.at + ROUNDING:
                return min(position, event.sequence - 1)
    return position
