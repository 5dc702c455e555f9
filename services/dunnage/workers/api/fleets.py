"""The fleets that this api answers for, and their states as a request is to see them."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from litestar.exceptions import NotFoundException

from dunnage.engine.state import State
from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.fleet.handles import Fleet
from dunnage.workers.api.capacity_line import CapacityLine
from dunnage.workers.api.pacing import Pacer
from dunnage.workers.api.past_states import PastStates

_CATCH_UP_SECONDS = 5.0


class FleetNotNamed(Exception):
    """The api serves several fleets, and the request names none."""


def connected(fleet: Fleet) -> Fleet:
    """Raises `Interrupted` while NATS is away, since its client would only buffer what is sent."""
    if not fleet.nats.is_connected:
        raise Interrupted("not connected to NATS")
    return fleet


class ServedFleets:
    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.pacer = list(names), Pacer()
        self.capacity_lines = {name: CapacityLine() for name in self.names}
        self._started: dict[str, Fleet] = {}
        self._past_states: dict[str, PastStates] = {}

    def start(self, fleet: Fleet) -> None:
        self._started[fleet.name], self._past_states[fleet.name] = fleet, PastStates(fleet, self.pacer)

    def choose(self, name: str | None) -> str:
        if not name and len(self.names) > 1:
            raise FleetNotNamed(f"fleet: there are several; choose one with ?fleet=: {', '.join(self.names)}")
        if name and name not in self.names:
            raise NotFoundException(f"this api serves no fleet {name!r:.80}")
        return name or self.names[0]

    def served(self, name: str | None) -> Fleet:
        """Returns the fleet that a request names, and makes the rest of the request use its clock."""
        if (fleet := self._started.get(self.choose(name))) is None:
            raise Interrupted("the api is starting, or has not reached NATS yet")
        fleet.clock.use()
        return fleet

    @asynccontextmanager
    async def state(self, fleet: Fleet, revision: int | None) -> AsyncIterator[State]:
        """Yields the state at a revision that the log has, or else once it has reached the log's end."""
        if revision is None:
            end = await fleet.log.last_revision()
            if not await fleet.mirror.within(_CATCH_UP_SECONDS, lambda state: state.revision >= end):
                raise Interrupted("the api has not caught up with the log")
            yield fleet.mirror.state
        else:
            async with self._past_states[fleet.name].at(revision) as state:
                yield state
