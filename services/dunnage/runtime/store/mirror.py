"""A copy of a fleet's state: it starts from the snapshot or a checkpoint, and then follows the log.

Facts are applied between awaits, so code that does not await sees one revision throughout.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from msgspec import DecodeError

from dunnage.engine.state import State
from dunnage.files.storage.folds import StateBuilder
from dunnage.files.storage.formats import plain_fact
from dunnage.runtime.base.tasks import REDIS_OUTAGES, Interrupted, describe
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.store.checkpoints import Checkpoints
from dunnage.runtime.store.log import Log, step
from dunnage.runtime.store.snapshot import Snapshot
from dunnage_schemas.facts import Fact

# It looks at the log every second. After a longer gap, as when the process was paused, it may be behind.
_FRESH_SECONDS = 3.5


class Mirror:
    def __init__(self, source: Log, snapshot: Snapshot, checkpoints: Checkpoints) -> None:
        # `state` is replaced whenever it has to be loaded, so read it anew after each await.
        self.state, self.tip = State(), Tip()
        self._log, self._snapshot, self._checkpoints = source, snapshot, checkpoints
        self._changed = asyncio.Event()
        self._following, self._looked_at = False, 0.0

    @property
    def live(self) -> bool:
        """True while it follows the log, having reached its end since it was last out of touch."""
        fresh = monotonic() - self._looked_at < _FRESH_SECONDS
        return self._following and fresh and not self._log.damage

    async def follow(self) -> None:
        """Keep up with the log for ever."""
        try:
            await self._read(for_ever=True)
        finally:
            self._following = False

    async def catch_up(self) -> State:
        """Reach at least the revision that the log has now."""
        await self._read(for_ever=False)
        return self.state

    async def until(self, test: Callable[[State], object]) -> State:
        while not (self.live and test(self.state)):
            await self._changed.wait()
        return self.state

    async def within(self, seconds: float, test: Callable[[State], object]) -> bool:
        """Like `until`, but give up after `seconds`. Returns whether the test was met."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.until(test)
                return True
        return False

    async def _read(self, *, for_ever: bool) -> None:
        if not await self._is_sound() or self.tip.revision == 0:
            self.state, self.tip = await self._load()
        self._looked_at, end = monotonic(), await self._log.last_revision()
        if not for_ever and self.tip.revision >= end:
            return
        async with self._log.reader(self.tip).opened() as reader:
            while for_ever or self.tip.revision < end:
                if for_ever and (moment := monotonic()) - self._looked_at >= _FRESH_SECONDS:
                    self._following = False
                    self._looked_at, end = moment, await self._log.last_revision()
                else:
                    self._looked_at = monotonic()
                self._following = for_ever and self.tip.revision >= end
                self._changed.set()
                self._changed.clear()
                if not (messages := await reader.take()) and not await self._is_sound():
                    raise Interrupted("the log no longer has the mirror's revision")
                for message in messages:
                    tip, event = step(self.tip, message)
                    self.state.apply(Fact(inbox=self.state.inbox) if event is None else plain_fact(event))
                    self.tip = tip

    async def _is_sound(self) -> bool:
        """Whether the log holds the mirror's last fact. Raises `Damaged`."""
        await self._log.require_open()
        return await self._log.verify_holds(self.tip, "a worker")

    async def _load(self) -> tuple[State, Tip]:
        try:
            if loaded := await self._snapshot.load(self._log, self._checkpoints):
                return loaded
        except (DecodeError, *REDIS_OUTAGES) as error:
            log.warning("Redis cannot be read, so the state is folded from the log", cause=describe(error))
        builder, tip = await self._checkpoints.newest(StateBuilder())
        return builder.state(), tip
