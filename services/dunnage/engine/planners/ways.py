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

# A pass stops searching once it has spent this many steps in vain.
_MOST_WASTED = 2048


class Ways:
    def __init__(self, state: State) -> None:
        self._state, self._wasted = state, 0
        self._failed = set[Shape]()
        # The shapes of the unschedulable workloads that are to be tried again.
        self._due = set[Shape]()

    def find(self, workload: WorkloadRecord) -> rearranging.Way | None:
        """For a workload that fits nowhere. An unschedulable one is tried only if `retry` found it a way."""
        if not rearranging.may_help(self._state):
            return None
        is_due = workload.state != "unschedulable" or shape_of(workload) in self._due
        return self._search(workload) if is_due else None

    def retry(
        self, queues: Iterable[tuple[Shape, Sequence[QueueKey]]], retries: Retries, now: datetime
    ) -> set[Shape]:
        """The shapes of the unschedulable workloads that now have a way. `retries` lasts between passes."""
        state = self._state
        if not rearranging.may_help(state):
            return set()
        firsts = {queue[0].name: (queue[0], shape) for shape, queue in queues}
        for name in retries.due(state, firsts, lambda name: firsts[name][0], now):
            if self._search(state.workloads[name]):
                self._due.add(firsts[name][1])
            if self._wasted >= _MOST_WASTED:
                break
        if firsts:
            retries.note_room(state)
        return self._due

    def _search(self, workload: WorkloadRecord) -> rearranging.Way | None:
        state, shape, effort = self._state, shape_of(workload), Effort()
        if shape in self._failed or self._wasted >= _MOST_WASTED or not needs_room(state, workload.name):
            return None
        among = ~state.columns.named(rejections_of(state, workload))
        if not (way := rearranging.way_for(state, Applicant("placement", workload), among, effort)):
            self._failed.add(shape)
            self._wasted += effort.spent
        return way
