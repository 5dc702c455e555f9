"""A copy of a fleet's state: it starts from the snapshot, and then follows the log.

Facts are applied between awaits, so code that does not await sees one revision throughout.
"""

import asyncio
from collections.abc import Callable

from msgspec import Struct
from redis.exceptions import RedisError

from dunnage.engine.state import State
from dunnage.runtime.log import Log, Tip, step
from dunnage.runtime.snapshot import Snapshot
from dunnage.runtime.tasks import describe
from dunnage.runtime.telemetry import REVISION, log
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import Fact


class _Logged(Struct):
    data: Fact


class Mirror:
    def __init__(self, source: Log, snapshot: Snapshot) -> None:
        # `state` is replaced whenever it has to be loaded, so read it anew after each await.
        self.state, self.tip = State(), Tip()
        # True while it follows the log, having once reached its end.
        self.live = False
        self._log, self._snapshot = source, snapshot
        self._changed = asyncio.Event()

    async def follow(self) -> None:
        """Keep up with the log for ever."""
        try:
            await self._read(for_ever=True)
        finally:
            self.live = False

    async def catch_up(self) -> State:
        """Reach at least the revision that the log has now."""
        await self._read(for_ever=False)
        return self.state

    async def until(self, test: Callable[[State], object]) -> State:
        while not (self.live and test(self.state)):
            await self._changed.wait()
        return self.state

    async def _read(self, *, for_ever: bool) -> None:
        if self.tip.revision == 0 or not await self._log.holds(self.tip):
            await self._load()
        end = await self._log.last_revision()
        if not for_ever and self.tip.revision >= end:
            return
        async with self._log.reader(self.tip).opened() as reader:
            while for_ever or self.tip.revision < end:
                self.live = for_ever and self.tip.revision >= end
                self._announce()
                for message in await reader.take():
                    tip, event = step(self.tip, message)
                    self.state.apply(
                        Fact(inbox=self.state.inbox) if event is None else decode(event, _Logged).data
                    )
                    self.tip = tip

    async def _load(self) -> None:
        try:
            state, tip = await self._snapshot.load()
        except RedisError as error:
            log.warning("Redis cannot be read, so the log is read from its start", cause=describe(error))
            state, tip = State(), Tip()
        self.state, self.tip = (state, tip) if await self._log.holds(tip) else (State(), Tip())

    def _announce(self) -> None:
        REVISION.labels(self._log.fleet).set(self.tip.revision)
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
