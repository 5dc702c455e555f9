"""The ledger without its servers: the engine's own rules, on one state."""

from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta

from msgspec.structs import replace

from dunnage.engine.model.policies import unbraked
from dunnage.engine.rules import ledger
from dunnage.engine.state import State
from dunnage.simulation.clock import Clock
from dunnage_schemas.base import Schema
from dunnage_schemas.facts import Fact
from dunnage_schemas.policy import Brakes, Policy
from dunnage_schemas.proposals import Action

# Looking for old records costs a pass over them all, and hardly matters to a run.
_EXPIRE_EVERY = timedelta(minutes=10)


class Ledger:
    """`reader` is given each fact at once. The platform takes them from `unread` when its turn comes."""

    def __init__(self, clock: Clock, reader: Callable[[Fact], None]) -> None:
        self.state = State()
        self.unread: deque[Fact] = deque()
        self._clock, self._reader = clock, reader
        self._ledger = ledger.Ledger(clock.now, _EXPIRE_EVERY)

    def observe(self, event: Schema) -> None:
        """A trace is true, so no removal is held. Pools are slowed only by a policy's own brakes."""
        if isinstance(event, Policy):
            own = replace(event, brakes=replace(event.brakes, share=1))
            event = unbraked(event) if event.brakes == Brakes() else own
        self._judge([event], ())

    def propose(self, actions: Sequence[Action]) -> None:
        """What is refused is decided again in a later pass, as on a live fleet."""
        self._judge((), actions)

    def _judge(self, events: Sequence[Schema], actions: Sequence[Action]) -> None:
        facts = self._ledger.judge(self.state, self._clock.now, events, actions).facts
        self.unread += facts
        for fact in facts:
            self._reader(fact)
