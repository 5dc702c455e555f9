"""The workloads that have no node, in the order in which they are served."""

from bisect import bisect_left, insort
from datetime import datetime

from dunnage.engine.shape import Shape, shape_of
from dunnage_schemas.records import WorkloadRecord

# Negated priority, age, arrival and name.
Turn = tuple[int, datetime, int, str]


def turn_of(workload: WorkloadRecord) -> Turn:
    """Sorts by priority and then age."""
    return (-workload.priority, workload.created_at or workload.arrived_at, workload.arrival, workload.name)


class Backlog:
    def __init__(self) -> None:
        # Each list is sorted, and none in `parked` is empty.
        self.pending: list[Turn] = []
        self.parked: dict[Shape, list[Turn]] = {}

    def add(self, workload: WorkloadRecord) -> None:
        pending = workload.state == "pending"
        insort(self.pending if pending else self.parked.setdefault(shape_of(workload), []), turn_of(workload))

    def remove(self, workload: WorkloadRecord) -> None:
        shape = None if workload.state == "pending" else shape_of(workload)
        turns = self.pending if shape is None else self.parked[shape]
        del turns[bisect_left(turns, turn_of(workload))]
        if shape is not None and not turns:
            del self.parked[shape]

    def names(self) -> list[str]:
        """Every waiting workload, first served first."""
        turns = [turn for turns in (self.pending, *self.parked.values()) for turn in turns]
        return [turn[-1] for turn in sorted(turns)]
