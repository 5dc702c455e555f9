"""Makes the calls that are due.

Calls about different names run in parallel and those about one name in turn. A call that bears no fruit is
repeated, less and less often if it keeps failing. None starts once the state no longer calls for it.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from contextlib import asynccontextmanager
from math import inf
from typing import NamedTuple

from dunnage.engine.state import State
from dunnage.runtime.base import log_context
from dunnage.runtime.base.tasks import end, wait
from dunnage.runtime.base.telemetry import CALLING, CALLS, log
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.ports import Events, NotYet, Underway

_AT_ONCE = 32
_CALL_SECONDS = 30.0
_REPEAT_SECONDS = 30.0
_RETRY_SECONDS = 2.0
_QUICK_RETRIES = 3


class PlatformAction(NamedTuple):
    name: str
    # Changes whenever the call would ask for something else.
    key: Hashable
    call: Callable[[], Awaitable[Events]]
    # Asked before each call, with why the platform put the last one off, if it did. Any events end the duty.
    give_up: Callable[[str | None], Events] = lambda _: ()
    # Nothing in the state shows that it was done, so one success is enough.
    once: bool = False
    # What metrics and logs call it.
    kind: str = "other"
    # The revision of the fact that asks for it, where the state keeps that. Otherwise logs name the newest.
    cause: int | None = None
    # Whether a later state still calls for it. Without this, it waits to be wanted again after any change.
    holds: Callable[[State], bool] = lambda _: False


class Calls:
    def __init__(self, fleet: Fleet) -> None:
        self.running: dict[str, asyncio.Task[None]] = {}
        self._fleet, self._clock = fleet, asyncio.get_running_loop().time
        self._queue: deque[PlatformAction] = deque()
        self._revision = -1
        self._drained = asyncio.Event()
        self._next_try: dict[Hashable, float] = {}
        self._put_off: dict[Hashable, str] = {}
        self._failures: dict[Hashable, int] = {}

    def want(self, actions: Iterable[PlatformAction]) -> None:
        """These are all the duties of the mirror's present state."""
        self._queue, self._revision = deque(actions), self._fleet.mirror.state.revision
        keys = {action.key for action in self._queue}
        self._next_try = {key: at for key, at in self._next_try.items() if key in keys}
        self._put_off = {key: why for key, why in self._put_off.items() if key in keys}
        self._failures = {key: count for key, count in self._failures.items() if key in keys}
        self._drained.clear()
        self._start_more()

    async def busy_for(self, seconds: float) -> None:
        """Wait so long, or until no wanted call is left to start."""
        if self._queue:
            await wait(self._drained, seconds)

    def _start_more(self) -> None:
        state = self._fleet.mirror.state
        if not self._fleet.mirror.live or state.undecidable:
            self._queue.clear()
        while self._queue and len(self.running) < _AT_ONCE:
            action = self._queue.popleft()
            due = action.name not in self.running and self._next_try.get(action.key, 0) <= self._clock()
            if due and (state.revision == self._revision or action.holds(state)):
                ending = action.give_up(self._put_off.get(action.key))
                self.running[action.name] = asyncio.create_task(self._perform(action, ending))
        if not self._queue:
            self._drained.set()

    async def _perform(self, action: PlatformAction, ending: Events) -> None:
        pause, failures = _RETRY_SECONDS, self._failures.pop(action.key, 0)
        fleet, began, outcome = self._fleet.name, self._clock(), "done"
        about = {"call": action.kind, "about": action.name}
        log_context.follow_fact(fleet, action.cause or self._revision)
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                await self._fleet.inbox.publish(ending or await action.call())
            self._put_off.pop(action.key, None)
            pause = inf if action.once else _REPEAT_SECONDS
        except NotYet as refusal:
            self._put_off[action.key], outcome = str(refusal), "put_off"
        except Underway:
            outcome = "underway"
            self._put_off.pop(action.key, None)
        except Exception as error:  # noqa: BLE001 - logged and tried again, without holding up the others
            outcome = "failed"
            log.warning("the platform did not take a call", **about, cause=repr(error))
            # It may have taken effect, so it is no longer safe to give up.
            self._put_off.pop(action.key, None)
            self._failures[action.key] = failures + 1
            pause = min(pause * max(1, failures + 2 - _QUICK_RETRIES), _REPEAT_SECONDS)
        CALLS.labels(fleet, action.kind, outcome).inc()
        CALLING.labels(fleet, action.kind).observe(self._clock() - began)
        log.debug("the platform was called", **about, outcome=outcome)
        self._next_try[action.key] = self._clock() + pause
        del self.running[action.name]
        self._start_more()


@asynccontextmanager
async def calling(fleet: Fleet) -> AsyncIterator[Calls]:
    calls = Calls(fleet)
    try:
        yield calls
    finally:
        calls.want(())
        await end(*calls.running.values())
