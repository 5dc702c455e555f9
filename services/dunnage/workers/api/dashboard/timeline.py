"""The data of the dashboard's charts: finished moves and pool sizes over time.

The facts are read from the log only when a page asks, and each of them once.
"""

import asyncio
from bisect import bisect_right
from collections import defaultdict
from itertools import pairwise
from typing import get_args

from dunnage.files.storage.formats import read_fact
from dunnage.runtime.admin.log_range import fact_at, kept_revisions, logged
from dunnage.runtime.admin.views import View
from dunnage.runtime.base.tasks import now
from dunnage.runtime.broker.reader import Reader
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.log import step
from dunnage.workers.api.dashboard.panels import MAX_POOLS
from dunnage.workers.api.pacing import Pacer
from dunnage_schemas import subjects
from dunnage_schemas.facts import Fact, MoveFinished, PoolResized
from dunnage_schemas.records import Outcome

_BUCKETS = 60
_SHORTEST_SECONDS = 10
# One request reads at most so many facts of one kind, so a long log takes several requests.
_READ_AT_ONCE = 10_000
# Each series keeps at most so many points in memory.
_KEPT = 100_000


class Timeline:
    def __init__(self) -> None:
        self._reading = asyncio.Lock()
        self._reset()

    def _reset(self) -> None:
        # The revision up to which each kind has been read.
        self._read = {"move.finished": 0, "pool.*": 0}
        # Each list is in the order of its times, which are seconds since the epoch.
        self._finished: dict[str, list[float]] = {outcome: [] for outcome in get_args(Outcome)}
        self._sizes = defaultdict[str, list[tuple[float, int]]](list)

    async def charts(self, fleet: Fleet, span: int | None, pacer: Pacer) -> View:
        """Returns the charts of the last `span` seconds, or else of all that the log keeps."""
        async with self._reading:
            kept = await kept_revisions(fleet)
            if max(self._read.values()) >= kept.stop:
                self._reset()
            whole = all([await self._read_more(fleet, kind, kept, pacer) for kind in self._read])
        end = now().timestamp()
        reach = (await fact_at(fleet, kept.start)).at.timestamp() if kept else end
        start = min(max(reach, end - span if span else 0), end - _SHORTEST_SECONDS)
        edges = [start + (end - start) * number / _BUCKETS for number in range(_BUCKETS + 1)]
        pools = sorted(fleet.mirror.state.pools)[:MAX_POOLS]
        return {
            "reach": reach,
            "firstRevision": kept.start,
            "start": start,
            "end": end,
            "whole": whole,
            "moves": {outcome: _counts(times, edges) for outcome, times in self._finished.items()},
            "pools": [{"name": name, "sizes": _peaks(self._sizes.get(name, []), edges)} for name in pools],
        }

    async def _read_more(self, fleet: Fleet, kind: str, kept: range, pacer: Pacer) -> bool:
        """Reads further facts of a kind, and returns whether it has reached the log's end."""
        if self._read[kind] >= kept.stop - 1:
            return True
        taken = 0
        reader = Reader(fleet.nats, fleet.log.stream, self._read[kind], subjects.log(fleet.name, kind))
        async with reader.opened():
            while await reader.pending():
                if taken >= _READ_AT_ONCE:
                    return False
                async for message in pacer.over(await reader.take()):
                    tip, event = step(Tip(message.metadata.sequence.stream - 1), message)
                    if event:
                        self._record(logged(tip.revision, event).at.timestamp(), read_fact(event)[1])
                    self._read[kind], taken = tip.revision, taken + 1
        self._read[kind] = max(self._read[kind], kept.stop - 1)
        return True

    def _record(self, at: float, fact: Fact) -> None:
        if isinstance(fact, MoveFinished):
            self._finished[fact.outcome].append(at)
            del self._finished[fact.outcome][:-_KEPT]
            return
        for name, pool in fact.changes.pools.items():
            if pool is None:
                self._sizes.pop(name, None)
                continue
            sizes, size = self._sizes[name], pool.size if pool.target is None else None
            if isinstance(fact, PoolResized):
                size = fact.target
                if not sizes:
                    sizes.append((0, size - fact.add + len(fact.remove)))
            if size is not None and not (sizes and sizes[-1][1] == size):
                sizes.append((at, size))
                del sizes[:-_KEPT]


def _counts(times: list[float], edges: list[float]) -> list[int]:
    return [after - before for before, after in pairwise(bisect_right(times, edge) for edge in edges)]


def _peaks(sizes: list[tuple[float, int]], edges: list[float]) -> list[int | None]:
    """Returns the largest size in each bucket, or None where none is known."""
    places = (bisect_right(sizes, edge, key=lambda sample: sample[0]) for edge in edges)
    spans = (sizes[max(first - 1, 0) : stop] for first, stop in pairwise(places))
    return [max((size for _, size in span), default=None) for span in spans]
