"""Bounds the searches that one pass spends on moves that can wait."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from dunnage.engine.planners.mover import Mover

T = TypeVar("T")

# The first is divided by the number of nodes, so that a small fleet seldom meets it.
_FRUITLESS, _LEAST_FRUITLESS = 1_000_000, 100
_STRIDE = 7919


class Ration:
    """Counts the searches that found no move."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._left = max(_LEAST_FRUITLESS, _FRUITLESS // max(len(mover.state.nodes), 1))

    def spend(self, searches: int = 1) -> None:
        self._left -= searches

    def serve(self, queue: Sequence[T], searches_each: int = 1) -> Iterator[T]:
        """Give the queue's entries until the ration or the disruption budget is used.

        A long queue starts at a place that changes with the time, so that hopeless entries starve no others.
        """
        is_long = len(queue) * searches_each > self._left > 0
        start = int(self._mover.now.timestamp()) * _STRIDE % len(queue) if is_long else 0
        for entry in (*queue[start:], *queue[:start]):
            if self._left <= 0 or self._mover.budget_is_used:
                return
            yield entry
