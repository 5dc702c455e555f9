"""Cuts long reads into short slices, so that the other workers on the event loop get most of its time."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

_WORK_SECONDS = 0.004
_REST_SECONDS = 0.005
_ITEMS_A_SLICE = 2000


class Pacer:
    """Readers rest one after another, so that many of them get no more time together than one would."""

    def __init__(self) -> None:
        self._resting, self._due = asyncio.Lock(), 0.0

    async def rest_if_due(self) -> None:
        if perf_counter() >= self._due:
            async with self._resting:
                await asyncio.sleep(_REST_SECONDS)
            self._due = perf_counter() + _WORK_SECONDS

    async def over(self, items: Iterable[T]) -> AsyncIterator[T]:
        """Yields the items, with rests. The fleet may change during a rest, so pass a copy of its table."""
        for item in items:
            if perf_counter() >= self._due:
                await self.rest_if_due()
            yield item

    def slices(self, items: Iterable[T]) -> AsyncIterator[list[T]]:
        """Like `over`, but yields lists, for items that each take less time than reading the clock."""
        rest = iter(items)
        return self.over(iter(lambda: list(islice(rest, _ITEMS_A_SLICE)), []))
