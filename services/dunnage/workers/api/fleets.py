"""The fleets that this api answers for, and their states as a request is to see them."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from litestar.exceptions import NotFoundException

from dunnage.engine.state import State
from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.fleet.handles import Fleet
from dunnage.workers.api.pacing import Pacer
from dunnage.workers.api.past_states import PastStates

_CATCH_UP_SECONDS = 5.0


class FleetNotNamed(Exception):
    """The api serves several fleets, and the request names none."""


class ServedFleet:
    def __init__(self, fleet: Fleet, pacer: Pacer) -> None:
        self._fleet, self.pacer = fleet, pacer
        self.clock = fleet.clock
        self._past_states = PastStates(fleet, pacer)

    @property
    def fleet(self) -> Fleet:
        """Raises `Interrupted` while NATS is away, since its client would only buffer what is sent."""
        if not self._fleet.nats.is_connected:
            raise Interrupted("not connected to NATS")
        return self._fleet

    async def current(self) -> State:
        """Returns the state once it has reached the revision that the log has now."""
        end = await self.fleet.log.last_revision()
        try:
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                return await self._fleet.mirror.until(lambda state: state.revision >= end)
        except TimeoutError:
            raise Interrupted("the api has not caught up with the log") from None

    @asynccontextmanager
    async def state(self, revision: int | None) -> AsyncIterator[State]:
        """Yields the state at a revision that the log has, or else the current one."""
        if revision is None:
            yield await self.current()
        else:
            async with self._past_states.at(revision) as state:
                yield state


class ServedFleets:
    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.pacer = list(names), Pacer()
        self._started: dict[str, ServedFleet] = {}

    def start(self, fleet: Fleet) -> None:
        self._started[fleet.name] = ServedFleet(fleet, self.pacer)

    def choose(self, name: str | None) -> str:
        if not name and len(self.names) > 1:
            raise FleetNotNamed(f"fleet: there are several; choose one with ?fleet=: {', '.join(self.names)}")
        if name and name not in self.names:
            raise NotFoundException(f"this api serves no fleet {name!r:.80}")
        return name or self.names[0]

    def served(self, name: str | None) -> ServedFleet:
        """Returns the fleet that a request names, and makes the rest of the request use its clock."""
        if (served := self._started.get(self.choose(name))) is None:
            raise Interrupted("the api is starting, or has not reached NATS yet")
        served.clock.use()
        return served
