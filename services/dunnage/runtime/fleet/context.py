"""What a worker is given: one fleet's changes to react to, and a way to propose."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from time import thread_time
from typing import Any, Literal

from dunnage.engine.planners import Plan
from dunnage.engine.planners.notes import note_changes, phrase
from dunnage.engine.state import State
from dunnage.runtime.base import log_context
from dunnage.runtime.base.settings import Mode
from dunnage.runtime.base.tasks import OUTAGES, end
from dunnage.runtime.base.telemetry import PLANNING, PROPOSALS, log
from dunnage.runtime.base.tracing import span
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import Lease
from dunnage.runtime.fleet.peers import Peers
from dunnage.runtime.fleet.requests import Requests
from dunnage_schemas.proposals import Action, Close, PlanMove, Proposal, Reopen, Resize, Verdict

# A replica that needs no lease is `active`.
Role = Literal["leading", "standby", "active"]

# A fault is reported for this long. A worker that keeps failing does so again well within that time.
_FAULT_SECONDS = 10.0
# Timers run out with no fact to say so. So a pass is taken this often although nothing has changed or, if it
# is costly, once in so many times its own length, up to a limit.
_RECHECK_SECONDS, _IDLE_FACTOR, _MAX_RECHECK_SECONDS = 1.0, 100, 30.0
# A paced worker rests this many times as long as it planned, and so leaves the core to the scheduler.
_REST_FACTOR = 10
_MIN_REST_SECONDS = 0.05
_MAX_STAND_BACK_SECONDS = 60.0
# nats-py writes from a task of its own, which needs a turn before planning takes the loop.
_SENDING_SECONDS = 0.001
# A much longer pass would keep the ledger's answer unread until it is given up on.
_MAX_FOLLOWED_SECONDS = 0.5
# Each of these gets a log line. The other actions are too many for that, but at the level `debug`.
_LOGGED_ACTIONS = frozenset((PlanMove, Close, Reopen, Resize))


class FleetContext:
    def __init__(self, fleet: Fleet, worker: str) -> None:
        self.fleet, self.worker = fleet, worker
        self.mode: Mode = fleet.settings.modes.of(worker)
        self.mirror = fleet.mirror
        # A worker that does not read the shared mirror puts its own test here.
        self.ready: Callable[[], bool] = lambda: self.mirror.live
        self._clock = asyncio.get_running_loop().time
        self.requests = Requests()
        self._lease: Lease | None = None
        self._fault: tuple[float, str] | None = None
        # When the pass began, by the clock and in CPU time, how long it took, and what a lost lease wasted.
        self._began = self._began_working = self._planning = self._wasted = 0.0

    async def work(self, run: Callable[["FleetContext"], Awaitable[None]]) -> None:
        try:
            await run(self)
        except Exception as error:
            if not isinstance(error, OUTAGES):
                self._fault = self._clock(), type(error).__name__
            raise

    @property
    def fault(self) -> str | None:
        """The kind of error that has just ended its work, unless that was a server's outage."""
        return self._fault[1] if self._fault and self._clock() - self._fault[0] < _FAULT_SECONDS else None

    @property
    def role(self) -> Role:
        return "active" if self._lease is None else "leading" if self._lease.holding else "standby"

    @asynccontextmanager
    async def lease(self, *meanwhile: Callable[[], Coroutine[Any, Any, object]]) -> AsyncIterator[Lease]:
        """Wait to be the fleet's only working replica of this worker."""
        # Replicas whose passes outlast a lease would otherwise take it from each other for ever.
        await asyncio.sleep(min(2 * self._wasted, _MAX_STAND_BACK_SECONDS))
        self._lease, self._wasted = Lease(self.fleet, self.worker, lambda: self.ready()), 0.0
        async with self._lease.held(*meanwhile):
            yield self._lease

    @asynccontextmanager
    async def peers(self) -> AsyncIterator[Peers]:
        """Share the fleet's work with the other replicas of this worker."""
        await self.mirror.until(lambda _: True)
        async with Peers(self.fleet, self.worker, lambda: self.mirror.live).joined() as peers:
            yield peers

    async def changes(self, *, paced: bool = True) -> AsyncIterator[State]:
        """The state after each change, and now and then without any, while it may be decided on."""
        while True:
            state = await self.mirror.until(lambda state: state.revision and not state.undecidable)
            generation = state.generation()
            self._begin_pass()
            yield state
            await asyncio.sleep(max(_MIN_REST_SECONDS, self._planning * _REST_FACTOR) if paced else 0)
            idle = min(self._planning * _IDLE_FACTOR, _MAX_RECHECK_SECONDS) if paced else 0
            await self.mirror.within(max(idle, _RECHECK_SECONDS), partial(_has_changed, generation))

    def _begin_pass(self) -> None:
        self._began, self._began_working, self._planning = self._clock(), thread_time(), 0.0
        log_context.follow_fact(self.fleet.name, self.mirror.state.revision)

    async def submit(
        self, plan: Plan, *, regardless: Sequence[Action] = (), reported: Sequence[Action] = ()
    ) -> None:
        """Carry out a plan or only report it, as the mode says.

        In any mode, `regardless` is carried out and `reported` is only reported.
        """
        acting = self.mode == "act"
        proposed = [*reported, *(() if acting else plan.actions)]
        notes = note_changes(self.mirror.state, self.worker, plan.obstacles, proposed)
        await self.propose([*regardless, *(plan.actions if acting else ()), *notes])

    async def submit_and_follow(self, plan: Plan, follow: Callable[[Plan], Awaitable[Plan]]) -> Plan | None:
        """Carry out a plan, and have the next one made while the ledger judges it.

        That one is dropped unless all of the first was accepted, so that nothing overtakes what was not.
        """
        await self._end_pass()
        judging, following, spent = asyncio.create_task(self._have_judged(plan.actions)), None, 0.0
        try:
            if self._planning < _MAX_FOLLOWED_SECONDS:
                await asyncio.sleep(_SENDING_SECONDS)
                self._begin_pass()
                following = await follow(plan)
                spent = self._clock() - self._began
            accepted = await judging
        finally:
            await end(judging)
        # The wait was no part of the pass.
        self._began = self._clock() - spent
        return following if accepted and self.mirror.live else None

    async def propose(self, proposals: Sequence[Proposal]) -> None:
        """Send proposals, and wait until the mirror shows what came of them."""
        await self._end_pass()
        if proposals:
            await self._have_judged(proposals)

    async def _end_pass(self) -> None:
        self._planning = self._clock() - self._began
        PLANNING.labels(self.fleet.name, self.worker).observe(self._planning)
        if self._lease:
            self._wasted = thread_time() - self._began_working
            await self._lease.confirm(retake=True)
            self._wasted = 0.0

    async def _have_judged(self, proposals: Sequence[Proposal]) -> bool:
        """Have the ledger judge proposals, and return whether it accepted them all."""
        about: dict[str, Any] = {"fleet": self.fleet.name, "worker": self.worker, "proposals": len(proposals)}
        with span("propose", **about):
            verdict = await self.fleet.ledger.propose(proposals)
        self._report(proposals, verdict)
        if verdict:
            await self.mirror.within(_RECHECK_SECONDS, lambda state: state.revision >= verdict.revision)
        return verdict is not None and not verdict.refused

    def _report(self, proposals: Sequence[Proposal], verdict: Verdict | None) -> None:
        if verdict is None:
            PROPOSALS.labels(self.fleet.name, self.worker, "unanswered").inc(len(proposals))
            return
        PROPOSALS.labels(self.fleet.name, self.worker, "accepted").inc(len(proposals) - len(verdict.refused))
        PROPOSALS.labels(self.fleet.name, self.worker, "refused").inc(len(verdict.refused))
        if log.is_enabled_for(logging.DEBUG) or not _LOGGED_ACTIONS.isdisjoint(map(type, proposals)):
            for place, proposal in enumerate(proposals):
                if isinstance(proposal, Action):
                    tell = log.info if type(proposal) in _LOGGED_ACTIONS else log.debug
                    _, _, words = phrase(proposal)
                    if place in verdict.refused:
                        tell("a proposal was refused", to=words, cause=verdict.refused[place])
                    else:
                        tell("a proposal was accepted", to=words)


def _has_changed(generation: int, state: State) -> bool:
    return state.generation() != generation
