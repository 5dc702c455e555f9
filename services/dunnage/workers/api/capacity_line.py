"""Lines up the questions about capacity, which may take many seconds on a large fleet.

They are answered one at a time in a thread, on a copy of the state, with rests as long as the work. Each
caller may have one question in the line, so that none can keep the others waiting.
"""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from time import monotonic
from typing import Any

from dunnage.engine.planners.capacity import Answer, Question, answer
from dunnage.engine.rules import Invalid
from dunnage.engine.state import State
from dunnage.engine.state.tables import BOOKKEEPING
from dunnage.files.errors import BadValue
from dunnage.runtime.base.tasks import Interrupted

MAX_WAITING = 8
MAX_SECONDS = 120
_WORK_SECONDS = 0.02
_KEPT_SECONDS = 120

Tables = Mapping[str, Mapping[str, Any]]


class _Stint:
    """One question's work. It rests as long as it has worked, and ends when it is no longer wanted."""

    def __init__(self) -> None:
        self.unwanted = Event()
        self._began = self._rested = monotonic()

    def begin(self) -> None:
        self._rested = monotonic()
        self.tick()

    def tick(self, *_: int) -> None:
        if (worked := monotonic() - self._rested) >= _WORK_SECONDS:
            self.unwanted.wait(min(worked, MAX_SECONDS / 10))
            self._rested = monotonic()
        if self.unwanted.is_set() or monotonic() - self._began > MAX_SECONDS:
            raise Interrupted(
                f"there was no answer within {MAX_SECONDS} s; `dunnage capacity` has no such limit"
            )


class CapacityLine:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "capacity")
        self._callers = set[str]()
        # The copy is kept for the next question, which then pays only for the records that have changed.
        self._copy: State | None = None
        self._expiry: asyncio.TimerHandle | None = None

    @staticmethod
    def tables_of(state: State) -> Tables:
        """The records as they are now, whatever becomes of the state."""
        return {name: dict(table) for name, table in state.tables.items() if name not in BOOKKEEPING}

    async def ask(self, caller: str, tables: Tables, question: Question) -> Answer:
        if caller in self._callers or len(self._callers) >= MAX_WAITING:
            whose = "your earlier question is" if caller in self._callers else "too many questions are"
            raise Interrupted(f"{whose} still being answered")
        loop, stint = asyncio.get_running_loop(), _Stint()
        self._callers.add(caller)
        try:
            return await loop.run_in_executor(self._thread, self._answer, tables, question, stint)
        except Invalid as error:
            raise BadValue(str(error)) from None
        finally:
            stint.unwanted.set()
            self._callers.remove(caller)
            if self._expiry:
                self._expiry.cancel()
            self._expiry = loop.call_later(_KEPT_SECONDS, setattr, self, "_copy", None)

    def _answer(self, tables: Tables, question: Question, stint: _Stint) -> Answer:
        stint.begin()
        state = self._copy = self._copy or State()
        for name, records in tables.items():
            kept = state.tables[name]
            for key in kept.keys() - records.keys():
                state.put(name, key, None)
            for key, record in records.items():
                if kept.get(key) is not record:
                    state.put(name, key, record)
                    stint.tick()
        return answer(state, question, stint.tick)
