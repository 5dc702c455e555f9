"""Rebuilds a fleet's state at an earlier revision, at a bounded cost.

One such state is kept for each fleet, and only while it is used. It moves forward by folding the log, back
by undoing what it folded, and otherwise starts again from a checkpoint. Readers take turns.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from dunnage.engine.state import State
from dunnage.files.storage.formats import plain_fact
from dunnage.runtime.admin.log_range import live_facts
from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.fleet.handles import Fleet
from dunnage.workers.api.pacing import Pacer
from dunnage_schemas.facts import TABLES, Fact

_UNDOABLE_FACTS = 100_000
_KEPT_SECONDS = 120
_MAX_READERS = 8

# The inbox position before a fact, and the table, key and earlier record of each that it changed.
_Undo = tuple[int, list[tuple[str, str, Any]]]


class PastStates:
    def __init__(self, fleet: Fleet, pacer: Pacer) -> None:
        self._fleet, self._pacer = fleet, pacer
        self._state: State | None = None
        self._undo = deque[_Undo](maxlen=_UNDOABLE_FACTS)
        self._lock, self._readers = asyncio.Lock(), 0
        self._expiry: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def at(self, revision: int) -> AsyncIterator[State]:
        """The log must have the revision. The state is good only inside the block."""
        if self._readers >= _MAX_READERS:
            raise Interrupted("too many requests wait for an earlier state")
        self._readers += 1
        try:
            async with self._lock:
                if self._expiry:
                    self._expiry.cancel()
                try:
                    yield await self._fleet.history.retry_if_trimmed(lambda: self._reach(revision))
                finally:
                    self._expiry = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._forget)
        finally:
            self._readers -= 1

    def _forget(self) -> None:
        self._state = None
        self._undo.clear()

    async def _reach(self, revision: int) -> State:
        state = await self._start_for(revision)
        async for _ in self._pacer.over(range(revision, state.revision)):
            state.inbox, records = self._undo.pop()
            for table, key, record in reversed(records):
                state.put(table, key, record)
            state.revision -= 1
        async with aclosing(live_facts(self._fleet, state.revision, revision, state.inbox)) as facts:
            async for logged in facts:
                fact = plain_fact(logged.event)
                self._undo.append(_undo_of(state, fact))
                state.apply(fact)
                await self._pacer.rest_if_due()
        return state

    async def _start_for(self, revision: int) -> State:
        """Returns the kept state, or a checkpoint if the kept one cannot reach the revision as cheaply."""
        listed, fleet, state = await self._fleet.checkpoints.listed(), self._fleet, self._state
        earlier = [checkpoint for checkpoint in listed if checkpoint.revision <= revision]
        if state and state.revision - len(self._undo) <= revision:
            followed = state.revision + 1 >= (await fleet.log.info()).state.first_seq
            if followed and not (earlier and earlier[-1].revision - state.revision > earlier[-1].records):
                return state
        del state
        self._forget()
        stored = await (fleet.checkpoints.load(earlier[-1]) if earlier else fleet.history.base())
        if stored.revision > revision:
            raise Interrupted(f"the log no longer reaches back to revision {revision}")
        self._state = await asyncio.to_thread(stored.state)
        return self._state


def _undo_of(state: State, fact: Fact) -> _Undo:
    keys = [(table, key) for table in TABLES for key in getattr(fact.changes, table)]
    if fact.explanation:
        keys.append(("explanations", fact.explanation.workload))
    return state.inbox, [(table, key, state.tables[table].get(key)) for table, key in keys]
