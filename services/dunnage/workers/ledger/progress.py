"""Tracks the time up to which the ledger has judged its inbox.

Time-outs are measured against that time, since an event that still waits may be the one that prevents them.
Under a lasting backlog they come as late as the events do, and so they still come.
"""

from datetime import datetime, timedelta

from nats.aio.msg import Msg

from dunnage.engine.rules.upkeep import LONG_AGO
from dunnage.runtime.broker.reader import Reader
from dunnage.runtime.fleet.handles import Fleet

_LOOK_EVERY = timedelta(seconds=0.5)


class Progress:
    def __init__(self, fleet: Fleet) -> None:
        self._inbox, self._clock = fleet.inbox, fleet.clock
        # Every event that was stored before this time has been judged.
        self.judged_until = LONG_AGO
        # A time, and the inbox's last sequence at that time.
        self._goal = LONG_AGO, 0

    async def look(self, reader: Reader, judged: int) -> None:
        """Call between rounds, with the sequence of the last event that was judged."""
        (at, last), moment = self._goal, self._clock.now()
        if judged >= last:
            self.judged_until = at
        if moment - at < _LOOK_EVERY:
            return
        if judged >= last:
            self._goal = moment, (await self._inbox.info()).state.last_seq
            if judged >= self._goal[1]:
                self.judged_until = moment
        elif reader.position <= judged and not await reader.pending():
            # The missing events were purged, and will never be read.
            self._goal = moment, 0

    def stored_at(self, message: Msg) -> datetime:
        """When an event reached the inbox. The bounds hold even if NATS's clock has just jumped."""
        stamp = self._clock.from_nats(message.metadata.timestamp)
        return min(max(stamp, self.judged_until), self._clock.now())
