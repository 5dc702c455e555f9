"""Lets a platform read its fleet's state, and wait for the result of its own reports."""

from collections.abc import Callable

from dunnage.engine.state import State
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.ports import Events


class Link:
    """The `FleetLink` of a process whose shared mirror follows the log."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def read(self) -> State:
        end = max(1, await self._fleet.log.last_revision())
        return await self._fleet.mirror.until(lambda state: state.revision >= end and not state.undecidable)

    async def until(self, test: Callable[[State], object]) -> State:
        return await self._fleet.mirror.until(test)

    async def report(self, events: Events) -> None:
        if events:
            await self._fleet.ledger.judged(await self._fleet.inbox.publish(events))
