"""The ledger's round: in what order events, the passing of time and proposals are judged.

The service, `plan`, the simulator and the tests all run this round. The service takes its steps one by one,
so that it can log their facts in pieces. The others have no servers, and call `Ledger.judge`.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from dunnage.engine.rules import (
    Facts,
    Refused,
    atomic_plans,
    brakes,
    failover,
    freed_room,
    group_moves,
    holds,
    judge,
    launches,
    purchases,
    slots,
    upkeep,
)
from dunnage.engine.state import State
from dunnage_schemas.base import Schema
from dunnage_schemas.facts import Fact
from dunnage_schemas.proposals import Proposal

E = TypeVar("E")
P = TypeVar("P")

_EXPIRE_EVERY = timedelta(seconds=30)
# New nodes are looked at this often even if no node or pool has changed.
_REVIEW_EVERY = timedelta(seconds=1)


class Rule(NamedTuple):
    """A step that the ledger takes by itself. Its facts must be applied as they are given."""

    facts: Facts


class Round(NamedTuple):
    facts: list[Fact]
    # The reason for each refused proposal.
    refusals: list[str]


class Ledger:
    """Holds the few timers that last from one round to the next."""

    def __init__(self, now: datetime, expire_every: timedelta | None = None) -> None:
        # When the fleet's platform was last heard from. Whoever delivers its events keeps this up.
        self.heard_at = now
        self._started_at = self._expired_at = now
        # The generation of the nodes and pools when launches were last reviewed, and the time.
        self._reviewed, self._reviewed_at = -1, now
        self._expire_every = _EXPIRE_EVERY if expire_every is None else expire_every

    def steps(
        self,
        state: State,
        events: Iterable[E],
        proposals: Iterable[P],
        now: datetime,
        judged_until: datetime,
        *,
        bounded: bool = True,
    ) -> Iterator[E | P | Rule]:
        """The steps of one round. Each must be judged before the next is asked for.

        Every event from before `judged_until` has been judged, and time-outs go by that time, since an event
        that still waits may be the one that prevents them. It is `LONG_AGO` while that is not known.
        With `bounded`, room that takes long to set aside is left to the next rounds.
        """
        yield Rule(atomic_plans.finish(state, now))
        yield Rule(freed_room.finish(state, now))
        yield from events
        if judged_until > upkeep.LONG_AGO:
            yield Rule(upkeep.watch_clock(state, self.heard_at, judged_until))
        yield Rule(upkeep.review_moves(state, now, judged_until))
        yield Rule(group_moves.review(state, now))
        yield Rule(holds.review(state, judged_until))
        if timed := abs(now - self._reviewed_at) >= _REVIEW_EVERY:
            self._reviewed_at = now
            yield Rule(purchases.expire(state, judged_until))
        if timed or self._reviewed != state.generation("nodes", "pools"):
            yield Rule(launches.review(state, now, judged_until))
            yield Rule(freed_room.review(state, now, judged_until))
            self._reviewed = state.generation("nodes", "pools")
        yield Rule(brakes.review(state, now, judged_until))
        yield Rule(slots.review(state, now, bounded=bounded))
        yield Rule(failover.review(state, now, bounded=bounded))
        yield from proposals
        if now - self._expired_at > self._expire_every:
            self._expired_at = now
            yield Rule(upkeep.expire(state, judged_until, self._started_at))

    def judge(
        self, state: State, now: datetime, events: Iterable[Schema] = (), proposals: Iterable[Proposal] = ()
    ) -> Round:
        """Run a whole round on a state, with no event left waiting. Raises `Invalid` for a bad event."""
        done = Round([], [])
        for step in self.steps(state, events, proposals, now, now, bounded=False):
            if isinstance(step, Rule):
                done.facts.extend(judge.settle(state, step.facts))
            elif not isinstance(step, Proposal):
                done.facts.extend(judge.observe(state, step, now))
            else:
                try:
                    done.facts.extend(judge.accept(state, step, now))
                except Refused as refusal:
                    done.refusals.append(str(refusal))
        return done
