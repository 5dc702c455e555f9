"""A clock that tells the date and time, but runs by elapsed time, and so does not jump with the host's."""

import time
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from math import inf

# Unlike `time.monotonic`, this goes on while the machine sleeps.
_ELAPSED = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
# After a smaller correction backwards, the clock stands still until it has caught up.
_MOST_STANDSTILL_SECONDS = 1.0


def host_time() -> float:
    """Return the host's own clock, in seconds since 1970. It may be wrong, and it may jump."""
    return time.time()


def elapsed() -> float:
    return time.clock_gettime(_ELAPSED)


class Clock:
    """A fleet's time. It starts at the host's time, and `timekeeping` then corrects it."""

    def __init__(self) -> None:
        self._origin, self._latest = host_time() - elapsed(), -inf
        # How many seconds NATS's clock was ahead of this one when it was last read.
        self.nats_skew = 0.0

    def seconds(self) -> float:
        return self._origin + elapsed()

    def now(self) -> datetime:
        self._latest = max(self._latest, self.seconds())
        return datetime.fromtimestamp(self._latest, UTC)

    def advance(self, seconds: float) -> None:
        self._origin += seconds
        self.nats_skew -= seconds
        if seconds < -_MOST_STANDSTILL_SECONDS:
            self._latest = -inf

    def skews(self) -> dict[str, float]:
        """How many seconds the host's clock and NATS's are ahead of this one."""
        return {"host": round(host_time() - self.seconds(), 3), "nats": round(self.nats_skew, 3)}

    def from_nats(self, stamp: datetime) -> datetime:
        """Convert a time that NATS stamped on a message. The result is off if NATS's clock has jumped."""
        return stamp - timedelta(seconds=self.nats_skew)

    def use(self) -> None:
        """Have `now` read this clock in the current task, and in the tasks that it starts."""
        IN_USE.set(self)


_OUTSIDE_FLEETS = Clock()
IN_USE = ContextVar("clock", default=_OUTSIDE_FLEETS)
