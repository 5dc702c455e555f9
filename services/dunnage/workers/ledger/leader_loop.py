"""The leading ledger's loop: take what has come, judge it, log it, answer."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from msgspec import DecodeError, Raw
from nats.aio.msg import Msg

from dunnage.engine.rules import future_times
from dunnage.engine.rules.configuration import Setup, configure
from dunnage.engine.rules.ledger import Ledger, Rule
from dunnage.engine.rules.upkeep import LONG_AGO
from dunnage.engine.state.tables import Speculation
from dunnage.files.misspellings import Misspellings
from dunnage.runtime.base.tasks import OUTAGES, now
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.broker.reader import BATCH
from dunnage.runtime.fleet.damage import check_log
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import Lease
from dunnage.runtime.store.ledger_client import proposals_subject
from dunnage.runtime.store.mirror import Mirror
from dunnage.workers.ledger.batch import Batch, Memory
from dunnage.workers.ledger.position import InboxPosition
from dunnage.workers.ledger.progress import Progress
from dunnage.workers.ledger.report import report
from dunnage.workers.ledger.traces import Traces
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import RecordsKept
from dunnage_schemas.proposals import Request, Verdict

# An idle ledger confirms this often that the log still ends where it thinks.
_CONFIRM_EVERY = timedelta(seconds=30)
_BEHIND_AFTER = timedelta(seconds=2)
_REFUSALS_KEPT = 1000
# A batch is this small if the log takes one fact at a time, since proposals wait for the round.
_SLOW_BATCH = 32
# A request is dropped after this time, since its sender has asked again or given up by then.
_REQUEST_LIFE = timedelta(seconds=10)


class _Asked(NamedTuple):
    message: Msg
    request: Request[Raw]
    at: datetime


class LeaderLoop:
    def __init__(self, fleet: Fleet, mirror: Mirror) -> None:
        self.open = False
        self._fleet, self._mirror = fleet, mirror
        self._requests: list[_Asked] = []
        self._refused_events: dict[int, str] = {}
        self._ledger, self._committed_at = Ledger(now()), now()
        self._position, self._progress = InboxPosition(fleet, mirror), Progress(fleet)
        self._memory = Memory(Traces(fleet.name), Misspellings())
        self._lease: Lease

    async def serve(self, lease: Lease) -> None:
        fleet, self._lease = self._fleet, lease
        await fleet.ensure_streams()
        await self._take_over()
        async with fleet.inbox.reader(self._mirror.state.inbox).opened() as reader:

            async def receive(message: Msg) -> None:
                try:
                    self._requests.append(_Asked(message, decode(message.data, Request[Raw]), now()))
                except DecodeError as error:
                    log.warning("ignoring a malformed proposal", cause=str(error))
                reader.arrived.set()

            subscription = await fleet.nats.subscribe(proposals_subject(fleet.name), cb=receive)
            try:
                self.open = True
                while True:
                    messages = await reader.take(_SLOW_BATCH if fleet.log.is_slow else BATCH)
                    # An idle ledger appends nothing, and so would not learn that it has to take over anew.
                    if damage := fleet.log.damage:
                        raise damage
                    await self._position.follow(messages)
                    await self._progress.look(reader, self._mirror.state.inbox)
                    await self._round(messages)
                    await asyncio.sleep(0)
            finally:
                self.open, self._requests = False, []
                with suppress(*OUTAGES):
                    await subscription.unsubscribe()

    async def _take_over(self) -> None:
        """Catch up, log the settings, and correct stored times that lie in the future."""
        fleet, settings = self._fleet, self._fleet.settings
        await check_log(fleet)
        await self._position.take_over()
        state, inbox = self._mirror.state, await fleet.inbox.info()
        setup = Setup(
            inbox=inbox.config.description or "",
            watched=fleet.platform.watcher is not None,
            stale_after=settings.stale_after,
            policy=settings.policy,
            pools=settings.pools,
        )
        with state.speculation() as speculation:
            if state.status.inbox != setup.inbox or state.inbox > inbox.state.last_seq:
                state.inbox = 0
                self._refused_events.clear()
            batch = Batch(fleet, state, self._memory, now(), partial(self._commit_piece, speculation))
            await batch.rule(configure(state, setup, now()))
            await batch.rule(future_times.rewind(state, now()))
            await self._commit(batch)
            speculation.commit()
        self._ledger.heard_at = LONG_AGO if state.status.stale else now()
        self._progress = Progress(fleet)

    async def _round(self, messages: list[Msg]) -> None:
        state, moment, judged_until = self._mirror.state, now(), self._progress.judged_until
        behind = moment - judged_until > _BEHIND_AFTER
        judged: list[tuple[_Asked, dict[int, str]]] = []
        with state.speculation() as speculation:
            batch = Batch(
                self._fleet,
                state,
                self._memory,
                moment,
                partial(self._commit_piece, speculation),
                behind=behind,
            )
            due = self._due_requests(moment)
            for step in self._ledger.steps(state, messages, due, moment, judged_until):
                if isinstance(step, Rule):
                    await batch.rule(step.facts)
                elif isinstance(step, Msg):
                    singles = self._fleet.inbox.events_in(step)
                    await batch.events(step, singles, stored_at := self._progress.stored_at(step))
                    if any(map(self._fleet.inbox.is_sign_of_life, singles)):
                        self._ledger.heard_at = stored_at
                else:
                    judged.append((step, await batch.proposals(step.request.proposals)))
            if not batch.entries and self._position.is_due():
                await batch.rule(iter([RecordsKept()]))
            if messages or judged or batch.entries or moment - self._committed_at > _CONFIRM_EVERY:
                self._committed_at = moment
                await self._commit(batch)
            speculation.commit()
        for (message, request, _), refused in judged:
            asked = range(request.since, request.through + 1)
            events = {sequence: why for sequence, why in self._refused_events.items() if sequence in asked}
            verdict = Verdict(revision=state.revision, refused=refused, refused_events=events)
            await message.respond(encode(verdict))
        await self._position.trim(self._lease)

    def _due_requests(self, moment: datetime) -> Iterator[_Asked]:
        """The requests whose events have been judged by the time that the first of them is asked for."""
        judged = self._mirror.state.inbox
        live = [asked for asked in self._requests if moment - asked.at < _REQUEST_LIFE]
        self._requests = [asked for asked in live if asked.request.through > judged]
        yield from (asked for asked in live if asked.message.reply and asked.request.through <= judged)

    async def _commit_piece(self, speculation: Speculation, batch: Batch) -> None:
        await self._commit(batch)
        self._mirror.state.keep_so_far(speculation)

    async def _commit(self, batch: Batch) -> None:
        fleet = self._fleet
        await self._lease.confirm()
        await fleet.dead.store(batch.dead)
        self._refused_events |= {sequence: why[:500] for sequence, why in batch.refused_events.items()}
        for sequence in list(self._refused_events)[:-_REFUSALS_KEPT]:
            del self._refused_events[sequence]
        self._mirror.tip = await fleet.log.append(self._mirror.tip, batch.entries, self._position.last)
        self._position.logged(batch.entries)
        report(fleet.name, batch)
