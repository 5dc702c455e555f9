"""What a platform has reported, in the order in which it is to be published."""

import asyncio
import heapq
import time
from collections import Counter
from itertools import count
from typing import NamedTuple

_LATEST_COPY = 6.0
_LATEST_DELAY = 1.5


class Report(NamedTuple):
    type: str
    data: dict
    # A duplicate has the number of its original.
    number: int
    # A later version of the object is ahead of it.
    overtaken: bool


class Outbox:
    def __init__(self, chance):
        self.reports = []
        self.acknowledged = []
        # How many faults want each kind of trouble now.
        self.troubles = Counter()
        self._chance, self._numbers = chance, count(1)
        self._late, self._newest = [], {}
        self._grown = asyncio.Event()

    @property
    def withholding(self):
        return bool(self._late)

    def add(self, kind, data):
        """An event without a version is as new as its place, so only those with one are reordered."""
        number, now = next(self._numbers), time.monotonic()
        if self.troubles["duplicate"] and self._chance.random() < 0.5:
            heapq.heappush(self._late, (now + self._chance.uniform(0, _LATEST_COPY), number, kind, data))
        if self.troubles["reorder"] and "version" in data and self._chance.random() < 0.5:
            heapq.heappush(self._late, (now + self._chance.uniform(0, _LATEST_DELAY), number, kind, data))
        else:
            self._append(number, kind, data)

    def release(self, until):
        while self._late and self._late[0][0] <= until:
            self._append(*heapq.heappop(self._late)[1:])

    async def after(self, cursor):
        while len(self.reports) <= cursor:
            self._grown.clear()
            await self._grown.wait()
        return self.reports[cursor:]

    def _append(self, number, kind, data):
        name, version = data.get("name"), data.get("version", 0)
        self._newest[name] = newest = max(version, self._newest.get(name, 0))
        self.reports.append(Report(kind, data, number, overtaken=version < newest))
        self._grown.set()
