"""Tells the calls that only inform when to give way to those that start, move or end workloads."""

import asyncio
from math import inf
from time import monotonic

# Work reaches the actuator in batches, so a shorter gap is not yet the end of a burst.
_LULL_SECONDS = 1.0


class Congestion:
    def __init__(self) -> None:
        self._ends_at = -inf

    def note(self) -> None:
        """Call whenever an urgent call has to wait for its turn."""
        self._ends_at = monotonic() + _LULL_SECONDS

    def seconds_left(self, deadline: float) -> float:
        """How long a call that is to be made by `deadline`, on the monotonic clock, still gives way."""
        return max(0.0, min(self._ends_at, deadline) - monotonic())

    async def give_way(self, seconds: float) -> None:
        """Wait for a lull in the urgent calls, but for at most `seconds`."""
        deadline = monotonic() + seconds
        while left := self.seconds_left(deadline):
            await asyncio.sleep(left)
