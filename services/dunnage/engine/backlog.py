"""The workloads that have no node, in the order in which they are served."""

from bisect import bisect_left, insort
from datetime import datetime

from dunnage.engine.shape import Shape, shape_of
from dunnage_schemas.records import WorkloadRecord

# Negated rank, age, arrival and name.
Turn = tuple[int, datetime, int, str]
# It is more than any two priorities differ by.
_DAEMON_RANK = 2**64


def rank_of(workload: WorkloadRecord) -> int:
    """Its priority, but a daemon goes before all other work, since it has no other node to go to."""
    return workload.priority + _DAEMON_RANK if workload.daemon else workload.priority


def turn_of(workload: WorkloadRecord) -> Turn:
    """Sorts by rank and then age."""
    return (-rank_of(workload), workload.created_at or workload.arrived_at, workload.arrival, workload.name)


class Backlog:
    def __init__(self) -> None:
        # Each list is sorted, and none in `parked` is empty. The `foreign` wait for another scheduler.
        self.pending: list[Turn] = []
        self.parked: dict[Shape, list[Turn]] = {}
        self.foreign: list[Turn] = []

    def __bool__(self) -> bool:
        return bool(self.pending or self.parked or self.foreign)

    def add(self, workload: WorkloadRecord) -> None:
        insort(self._queue(workload), turn_of(workload))

    def remove(self, workload: WorkloadRecord) -> None:
        turns = self._queue(workload)
        del turns[bisect_left(turns, turn_of(workload))]
        if not turns and workload.state != "pending":
            self.parked.pop(shape_of(workload), None)

    def names(self) -> list[str]:
        """Every waiting workload, first served first."""
        turns = [turn for turns in (self.pending, self.foreign, *self.parked.values()) for turn in turns]
        return [turn[-1] for turn in sorted(turns)]

    def _queue(self, workload: WorkloadRecord) -> list[Turn]:
        if workload.state == "pending":
            return self.foreign if workload.foreign else self.pending
        return self.parked.setdefault(shape_of(workload), [])
