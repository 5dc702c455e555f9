"""Chooses the waiting workloads for which room that is set aside is asked to make way, within one pass."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.rules import rearranging
from dunnage.engine.rules.admission import Applicant
from dunnage.engine.rules.rejections import rejections_of
from dunnage.engine.rules.reservations import needs_room
from dunnage.engine.rules.retries import Retries
from dunnage.engine.rules.standby_search import Effort
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import QueueKey
from dunnage_schemas.records import WorkloadRecord

# A pass of the service begins no search once it has spent the first number of steps, nor any other pass
# once it has spent the second.
STEPS_A_PASS, _MOST_STEPS = 256, 16_384


class Ways:
    def __init__(self, state: State, retries: Retries | None = None, steps: int = _MOST_STEPS) -> None:
        """`retries` lasts between passes, and brings back the workloads for which the steps ran out."""
        self._state, self._retries, self._steps = state, retries or Retries(), steps
        self._effort, self._failed = Effort(), set[Shape]()
        # The shapes of the unschedulable workloads that have a way.
        self._due = set[Shape]()

    def find(self, workload: WorkloadRecord) -> rearranging.Way | None:
        """For a workload that fits nowhere. An unschedulable one is tried only if `retry` found it a way."""
        if not rearranging.may_help(self._state):
            return None
        if workload.state == "unschedulable" and shape_of(workload) not in self._due:
            return None
        if self._effort.spent >= self._steps:
            self._retries.wake()
            return None
        return self._search(workload)

    def retry(self, queues: Iterable[tuple[Shape, Sequence[QueueKey]]], now: datetime) -> set[Shape]:
        """The shape of the first unschedulable workloads that now have a way, if any have."""
        state = self._state
        if not (self._steps and rearranging.may_help(state)):
            return set()
        firsts = {queue[0].name: (queue[0], shape) for shape, queue in queues}
        for name in self._retries.due(state, firsts, lambda name: firsts[name][0], now):
            if self._search(state.workloads[name]):
                self._due.add(firsts[name][1])
                self._effort = Effort()
            if self._due or self._effort.spent >= self._steps:
                break
        if firsts:
            self._retries.note_room(state)
        return self._due

    def _search(self, workload: WorkloadRecord) -> rearranging.Way | None:
        state, shape = self._state, shape_of(workload)
        if shape in self._failed or not needs_room(state, workload.name):
            return None
        among = ~state.columns.named(rejections_of(state, workload))
        if not (way := rearranging.way_for(state, Applicant("placement", workload), among, self._effort)):
            self._failed.add(shape)
        return way
