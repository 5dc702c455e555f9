"""A sample of the workloads that depends only on which of them exist, and seldom changes.

Each name hashes to a fixed ticket, and the workloads with the lowest few tickets are the anchors. A workload
is in the sample if its ticket is at most a fixed multiple of the highest anchor's, and it arrived no later
than the newest anchor. So an arrival changes the sample only if it is an anchor, which happens about six
times while the number of workloads doubles, and a departure changes it only if it was in the sample.
"""

from collections.abc import Callable
from heapq import nsmallest
from zlib import crc32

from dunnage_schemas.records import WorkloadRecord

_ANCHORS = 8
# The sample has about this many workloads for each anchor.
_REACH = 256
# Tickets are kept up to this many times the reach, so that the sample can widen as workloads leave.
_RESERVE = 4
_TICKETS = 2**32


def ticket_of(name: str) -> int:
    # Similar names have related checksums, which the multiplication scatters.
    return crc32(name.encode(errors="replace")) * 2654435761 % _TICKETS


class Sample:
    def __init__(self, tally: Callable[[WorkloadRecord, int], None]) -> None:
        """`tally` is told of each workload that joins the sample, with 1, or leaves it, with -1."""
        self._tally = tally
        # The ticket, arrival, name and record of every workload with a ticket up to `_kept`, by name.
        self._pool: dict[str, tuple[int, int, str, WorkloadRecord]] = {}
        self._kept = _TICKETS
        self._trim_at = 2 * _ANCHORS * _REACH * _RESERVE
        # The highest ticket and the latest arrival among the anchors, when they were last drawn.
        self._anchor, self._newest = _TICKETS, -1
        self._drawn = True

    def __bool__(self) -> bool:
        """Whether it knows of any workload. This is exact only after `settle`."""
        return bool(self._pool)

    def enter(self, workload: WorkloadRecord, sign: int) -> None:
        if (ticket := ticket_of(workload.name)) > self._kept:
            return
        if sign > 0:
            self._pool[workload.name] = ticket, workload.arrival, workload.name, workload
        else:
            del self._pool[workload.name]
        if ticket <= self._anchor * _REACH and workload.arrival <= self._newest:
            self._tally(workload, sign)
        if ticket <= self._anchor:
            self._drawn = False
        if len(self._pool) > self._trim_at:
            self._trim()

    def settle(self) -> bool:
        """Bring the tally up to date. False if so many have left that every workload must be entered anew."""
        if not self._drawn:
            self._draw()
        return min(self._anchor * _REACH, _TICKETS) <= self._kept

    def _draw(self) -> None:
        anchors = nsmallest(_ANCHORS, self._pool.values())
        old_reach, old_newest = self._anchor * _REACH, self._newest
        self._anchor = anchors[-1][0] if len(anchors) == _ANCHORS else _TICKETS
        self._newest, self._drawn = max((arrival for _, arrival, *_ in anchors), default=-1), True
        reach, newest = self._anchor * _REACH, self._newest
        for ticket, arrival, _, workload in self._pool.values():
            was_in = ticket <= old_reach and arrival <= old_newest
            if sign := (ticket <= reach and arrival <= newest) - was_in:
                self._tally(workload, sign)

    def _trim(self) -> None:
        self._draw()
        self._kept = min(self._kept, self._anchor * _REACH * _RESERVE)
        self._pool = {name: entry for name, entry in self._pool.items() if entry[0] <= self._kept}
        self._trim_at = max(self._trim_at, 2 * len(self._pool))
