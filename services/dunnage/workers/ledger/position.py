"""How far the leading ledger has come in the inbox, and the trimming of what lies behind that.

The inbox is trimmed only up to a position that the log holds. So events that are missing after that position
were lost, and not judged by an earlier ledger without leaving a fact.
"""

from collections.abc import Sequence
from time import monotonic

from nats.aio.msg import Msg

from dunnage.files.storage.formats import effect_of
from dunnage.runtime.broker.reader import sequences
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.damage import check_inbox
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import Lease
from dunnage.runtime.store.inbox import Judged
from dunnage.runtime.store.log import Entry
from dunnage.runtime.store.mirror import Mirror

_TRIM_EVERY = 1000
_TRIM_SECONDS = 1.0


class InboxPosition:
    def __init__(self, fleet: Fleet, mirror: Mirror) -> None:
        self._fleet, self._mirror = fleet, mirror
        # The last event that was taken, and the log's end when this ledger last appended.
        self.last: Judged | None = None
        self._tip = Tip()
        self._logged = self._trimmed = 0
        self._trimmed_at = monotonic()
        # Whether an operator has limited the inbox, so that what has been judged may keep new events out.
        self._is_limited = False

    async def take_over(self) -> None:
        """Catch up with the log, and check the inbox against it. Raises `Damaged`."""
        await self._mirror.catch_up()
        if self._mirror.tip != self._tip or self.last is None:
            self.last = await self._fleet.log.last_judged()
        await check_inbox(self._fleet, self._mirror, self.last)
        self._tip, self._logged, self._trimmed = self._mirror.tip, await self._fleet.log.last_position(), 0

    async def follow(self, messages: Sequence[Msg]) -> None:
        """Call with the events that are about to be judged. Raises `Damaged` if some before them are gone."""
        if messages:
            if sequences(messages[0])[0] > self._mirror.state.inbox + 1:
                await check_inbox(self._fleet, self._mirror, self.last)
            self.last = Judged.of(messages[-1])

    def logged(self, entries: Sequence[Entry]) -> None:
        self._tip = self._mirror.tip
        if entries:
            self._logged = effect_of(entries[-1].payload).inbox

    def is_due(self) -> bool:
        """Whether a fact should be logged only for its position, so that the inbox can be trimmed."""
        unlogged = self._mirror.state.inbox - self._logged
        return unlogged > _TRIM_EVERY or (self._is_limited and unlogged > 1)

    async def trim(self, lease: Lease) -> None:
        """Whatever has been logged is trimmed within a second."""
        untrimmed = self._logged - self._trimmed
        if untrimmed <= _TRIM_EVERY and monotonic() - self._trimmed_at < _TRIM_SECONDS:
            return
        if untrimmed > 1:
            await lease.confirm()
            await self._fleet.inbox.trim(self._logged)
            self._trimmed = self._logged
        if self._mirror.state.inbox - self._logged > 1:
            limits = (await self._fleet.inbox.info()).config
            self._is_limited = max(limits.max_msgs or 0, limits.max_bytes or 0) > 0
        self._trimmed_at = monotonic()
