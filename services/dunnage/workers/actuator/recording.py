"""Has the platform tell its users of each placement and eviction that it has carried out.

The state soon forgets these, so the log is the queue. The first replica reads it and stores its position, and
whoever is first next goes on from there. In a burst the urgent calls go first, though never for long.
"""

import asyncio
from datetime import datetime, timedelta
from math import inf
from time import monotonic

from dunnage.files.storage.formats import plain_fact
from dunnage.runtime.base.backoff import Backoff
from dunnage.runtime.base.tasks import Interrupted, now
from dunnage.runtime.base.telemetry import CALLS, log
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.peers import Peers
from dunnage.runtime.fleet.ports import Recorder
from dunnage.runtime.store.log import step
from dunnage.runtime.store.positions import Position, StoredPosition
from dunnage.workers.actuator.congestion import Congestion
from dunnage.workers.actuator.outcomes import Outcome, Outcomes, oldest_order
from dunnage_schemas.records import WorkloadRecord

# This is more than the urgent calls get, so that what is overdue catches up with them.
_AT_ONCE = 48
_FACTS_AT_ONCE = 512
_GIVES_WAY = timedelta(seconds=20)
# Older news is of no use. Kubernetes itself keeps an event for this long.
_STALE_AFTER = timedelta(hours=1)
# The position is stored this soon after something was recorded, and otherwise at the longer interval.
_SAVE_SECONDS, _IDLE_SAVE_SECONDS = 1.0, 60.0
_STANDBY_SECONDS = 0.5


class Recording:
    def __init__(self, fleet: Fleet, recorder: Recorder, peers: Peers, congestion: Congestion) -> None:
        """Make it before the first urgent call. Without a stored position, it starts from the mirror's."""
        self._fleet, self._recorder, self._peers, self._congestion = fleet, recorder, peers, congestion
        self._stored = StoredPosition(fleet.nats, fleet.name, "recording", fleet.replicas)
        self._first = self._position(oldest_order(fleet.mirror.state), fleet.mirror.state.revision)

    def _position(self, oldest: int | None, done: int) -> Position:
        return Position(self._fleet.log.label.identity, oldest - 1 if oldest else done, done)

    async def run(self) -> None:
        while True:
            if self._is_first():
                await self._follow(await self._resume())
            await asyncio.sleep(_STANDBY_SECONDS)

    def _is_first(self) -> bool:
        return self._fleet.mirror.live and self._peers.share().index == 0

    async def _resume(self) -> Position:
        stored, kept = await self._stored.load(), (await self._fleet.log.info()).state
        identity = self._fleet.log.label.identity
        for position in filter(None, (stored, self._first)):
            if position.log == identity and position.done <= kept.last_seq:
                return Position(identity, max(position.start, kept.first_seq - 1), position.done)
        return self._position(None, kept.last_seq)

    async def _follow(self, begun: Position) -> None:
        outcomes, tip, saved_at, unsaved = Outcomes(), Tip(begun.start), -inf, False
        async with self._fleet.log.reader(tip).opened() as reader:
            while self._is_first():
                since_saved = monotonic() - saved_at
                if since_saved > (_SAVE_SECONDS if unsaved else _IDLE_SAVE_SECONDS):
                    oldest = outcomes.oldest_order() or tip.revision + 1
                    await self._stored.save(self._position(oldest, max(tip.revision, begun.done)))
                    saved_at, unsaved = monotonic(), False
                due: list[tuple[Outcome, datetime]] = []
                for message in await reader.take(_FACTS_AT_ONCE):
                    tip, event = step(tip, message)
                    found = list(outcomes.read(plain_fact(event), tip.revision)) if event else []
                    if found and tip.revision > begun.done:
                        at = self._fleet.clock.from_nats(message.metadata.timestamp)
                        due += [(outcome, at) for outcome in found]
                if due:
                    await self._record_all(due)
                    unsaved = True

    async def _record_all(self, due: list[tuple[Outcome, datetime]]) -> None:
        rest = iter(due)

        async def work() -> None:
            for outcome, at in rest:
                await self._congestion.give_way((at + _GIVES_WAY - now()).total_seconds())
                await self._record(outcome, at)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(_AT_ONCE, len(due))):
                tasks.create_task(work())

    async def _record(self, outcome: Outcome, at: datetime) -> None:
        workload, backoff = outcome.workload, Backoff(1.0, 10.0)
        while now() - at < _STALE_AFTER:
            try:
                if outcome.kind == "placed":
                    await self._recorder.placed(workload, outcome.ordered, at)
                else:
                    await self._recorder.evicted(workload, self._taker_of(outcome), at)
            except Interrupted as error:
                CALLS.labels(self._fleet.name, "record", "failed").inc()
                if backoff.is_new(str(error)):
                    log.warning(
                        "the platform did not take a call",
                        call="record",
                        about=workload.name,
                        cause=str(error),
                    )
                await asyncio.sleep(backoff.next_pause())
            else:
                CALLS.labels(self._fleet.name, "record", "done").inc()
                return

    def _taker_of(self, outcome: Outcome) -> WorkloadRecord | None:
        eviction = outcome.workload.eviction
        taker = self._fleet.mirror.state.workloads.get(eviction.taker or "") if eviction else None
        return taker if taker and taker.arrival < outcome.ordered else None
