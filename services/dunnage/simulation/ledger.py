"""The ledger without its servers: the engine's own rules, on one state."""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from dunnage.engine.model.policies import unbraked
from dunnage.engine.rules import Refused, judge, upkeep
from dunnage.engine.state import State
from dunnage.simulation.clock import Clock
from dunnage_schemas.base import Schema
from dunnage_schemas.facts import Fact
from dunnage_schemas.policy import Brakes, Policy
from dunnage_schemas.proposals import Action


class Ledger:
    """`reader` is given each fact at once. The platform takes them from `unread` when its turn comes."""

    def __init__(self, clock: Clock, reader: Callable[[Fact], None]) -> None:
        self.state = State()
        self.unread: deque[Fact] = deque()
        self._clock, self._reader = clock, reader

    def observe(self, event: Schema) -> None:
        """A trace is true, so no removal is held. Pools are slowed only by a policy's own brakes."""
        if isinstance(event, Policy):
            own = replace(event, brakes=replace(event.brakes, share=1))
            event = unbraked(event) if event.brakes == Brakes() else own
        self._log(judge.observe(self.state, event, self._clock.now))

    def propose(self, action: Action) -> None:
        """What is refused is decided again in a later pass, as on a live fleet."""
        try:
            facts = judge.accept(self.state, action, self._clock.now)
        except Refused:
            return
        self._log(facts)

    def review_moves(self) -> None:
        self._log(judge.settle(self.state, upkeep.review_moves(self.state, self._clock.now)))

    def expire(self) -> None:
        self._log(judge.settle(self.state, upkeep.expire(self.state, self._clock.now)))

    def _log(self, facts: list[Fact]) -> None:
        self.unread += facts
        for fact in facts:
            self._reader(fact)
