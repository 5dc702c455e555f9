"""A virtual clock. It jumps from one appointment to the next, and counts seconds from the trace's start."""

import heapq
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import count
from math import inf

# Later than any `createdAt`, so that a workload which states one is older than those that arrive.
EPOCH = datetime(2200, 1, 1, tzinfo=UTC)


class Clock:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.now = EPOCH
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    @property
    def upcoming(self) -> float:
        """The time of the next appointment."""
        return self._agenda[0][0] if self._agenda else inf

    def at(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (seconds, next(self._order), action))

    def advance(self, seconds: float) -> None:
        """Keeps the appointments that are due, oldest first. Any that they make wait for the next call."""
        self.seconds, self.now = seconds, EPOCH + timedelta(seconds=seconds)
        due = []
        while self.upcoming <= seconds:
            due.append(heapq.heappop(self._agenda)[-1])
        for action in due:
            action()
