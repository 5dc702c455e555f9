"""Makes the calls to the platform that are due, and repeats them.

Calls about different names run in parallel, and those about one name in turn. A call is repeated until the
state no longer asks for it, less and less often if it keeps failing.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable
from math import inf
from time import monotonic
from typing import NamedTuple

from dunnage.engine.state import State
from dunnage.runtime.base import log_context
from dunnage.runtime.base.backoff import Backoff
from dunnage.runtime.base.tasks import end, wait
from dunnage.runtime.base.telemetry import CALLING, CALLS, log
from dunnage.runtime.base.tracing import span
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.ports import Events, NotYet, Underway
from dunnage.workers.actuator.congestion import Congestion

_AT_ONCE = 32
_CALL_SECONDS = 30.0
_REPEAT_SECONDS = 30.0
_RETRY_SECONDS = 2.0
_QUICK_RETRIES = 3
_LOOK_AGAIN_SECONDS = 0.25


class PlatformAction(NamedTuple):
    """One call that the state asks for."""

    name: str
    # The key changes whenever the call would ask for something else.
    key: Hashable
    call: Callable[[], Awaitable[Events]]
    # This is asked before each call, with the reason why the platform put the last one off, if it did. If it
    # returns events, they are published in place of the call.
    give_up: Callable[[str | None], Events] = lambda _: ()
    # This is set if nothing in the state shows that the call was made, so one success is enough.
    once: bool = False
    # What metrics and logs call it.
    kind: str = "other"
    # The revision of the fact that asks for it, where the state keeps that. Otherwise logs name the newest.
    cause: int | None = None
    # This says whether a later state still asks for the call. By default, any change drops the action from
    # the queue until it is listed again.
    holds: Callable[[State], bool] = lambda _: False
    # A call that only informs gives way to congested urgent calls for up to this many seconds. The state may
    # well overtake it meanwhile.
    gives_way: float = 0.0


class _LastCall(NamedTuple):
    """What came of the last call for an action."""

    due_again_at: float
    # Why the platform put the call off, if it did.
    refusal: str | None
    # This is set while the calls keep failing.
    backoff: Backoff | None


class Calls:
    def __init__(self, fleet: Fleet, congestion: Congestion | None = None, *, urgent: bool = False) -> None:
        """`urgent` calls report to `congestion`, and the others heed it."""
        self._congestion, self._urgent = congestion or Congestion(), urgent
        self.running: dict[str, asyncio.Task[None]] = {}
        self._fleet, self._clock = fleet, asyncio.get_running_loop().time
        self._queue: deque[PlatformAction] = deque()
        self._revision = -1
        self._drained = asyncio.Event()
        self._last_calls: dict[Hashable, _LastCall] = {}
        # The actions that give way at present, the timer that queues them again, and how long each may wait.
        self._waiting: list[PlatformAction] = []
        self._timer: asyncio.TimerHandle | None = None
        self._deadlines: dict[Hashable, float] = {}
        # No waiting action's deadline is earlier than this.
        self._first_deadline = inf

    def want(self, actions: Iterable[PlatformAction]) -> None:
        """Replace the queue with all the actions of the mirror's present state."""
        self._queue, self._revision = deque(actions), self._fleet.mirror.state.revision
        keys = {action.key for action in self._queue}
        self._last_calls = {key: last for key, last in self._last_calls.items() if key in keys}
        self._deadlines = {key: deadline for key, deadline in self._deadlines.items() if key in keys}
        self._waiting.clear()
        self._drained.clear()
        self._start_more()

    async def busy_for(self, seconds: float) -> None:
        """Wait for `seconds`, or until no call is left to start."""
        if self._queue:
            await wait(self._drained, seconds)

    async def aclose(self) -> None:
        self.want(())
        if self._timer:
            self._timer.cancel()
        await end(*self.running.values())

    def _start_more(self) -> None:
        state = self._fleet.mirror.state
        if not self._fleet.mirror.live or state.undecidable:
            self._queue.clear()
        while self._queue and len(self.running) < _AT_ONCE:
            action = self._queue.popleft()
            last = self._last_calls.get(action.key)
            if action.name in self.running or (last and last.due_again_at > self._clock()):
                continue
            if action.gives_way and self._gives_way(action):
                self._waiting.append(action)
            elif state.revision == self._revision or action.holds(state):
                ending = action.give_up(last.refusal if last else None)
                self.running[action.name] = asyncio.create_task(self._perform(action, ending))
        if not self._queue:
            self._drained.set()
        elif self._urgent:
            self._congestion.note()
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_LOOK_AGAIN_SECONDS, self._queue_again)

    def _gives_way(self, action: PlatformAction) -> bool:
        """An action's deadline comes closer if a later state allows it less time."""
        deadline = min(self._deadlines.get(action.key, inf), monotonic() + action.gives_way)
        self._deadlines[action.key], self._first_deadline = deadline, min(deadline, self._first_deadline)
        return self._congestion.seconds_left(deadline) > 0

    def _queue_again(self) -> None:
        if not self._congestion.seconds_left(self._first_deadline):
            self._queue.extend(self._waiting)
            self._waiting, self._first_deadline = [], inf
        self._timer = None
        self._start_more()

    async def _perform(self, action: PlatformAction, ending: Events) -> None:
        last, pause, refusal, backoff = self._last_calls.get(action.key), _RETRY_SECONDS, None, None
        fleet, began, outcome = self._fleet.name, self._clock(), "done"
        about = {"call": action.kind, "about": action.name}
        log_context.follow_fact(fleet, action.cause or self._revision)
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                with span(action.kind, fleet=fleet, about=action.name):
                    await self._fleet.inbox.publish(ending or await action.call())
            pause = inf if action.once else _REPEAT_SECONDS
        except NotYet as error:
            refusal, outcome = str(error), "put_off"
        except Underway:
            outcome = "underway"
        except Exception as error:  # noqa: BLE001 - logged and tried again, without holding up the others
            # The call may have taken effect, so an earlier refusal no longer makes it safe to give up.
            log.warning("the platform did not take a call", **about, cause=repr(error))
            backoff = (last and last.backoff) or Backoff(pause, _REPEAT_SECONDS, doubles_after=_QUICK_RETRIES)
            pause, outcome = backoff.next_pause(), "failed"
        CALLS.labels(fleet, action.kind, outcome).inc()
        CALLING.labels(fleet, action.kind).observe(self._clock() - began)
        log.debug("the platform was called", **about, outcome=outcome)
        self._last_calls[action.key] = _LastCall(self._clock() + pause, refusal, backoff)
        del self.running[action.name]
        self._start_more()
