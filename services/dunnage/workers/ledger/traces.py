"""Carries a `traceparent` from an inbound event to the facts that it causes.

The facts of the event itself get it, and so do later decisions about the workload or node that it names. This
is kept in memory only, so a ledger that takes over logs those decisions without it.
"""

from dunnage.runtime.base.tracing import span
from dunnage_schemas import facts
from dunnage_schemas.base import Schema
from dunnage_schemas.inbound import CancelRequest, DrainRequest, MoveRequest, WorkloadRemoval
from dunnage_schemas.model import Workload

_REMEMBERED = 10_000


class Traces:
    def __init__(self, fleet: str) -> None:
        self._fleet = fleet
        # The trace of the last event about each workload and each drained node, oldest first.
        self._last: dict[tuple[str, str], str] = {}

    def observe(self, data: Schema, traceparent: str | None) -> None:
        if not (traceparent or self._last):
            return
        match data:
            case Workload(name=name) | WorkloadRemoval(name=name):
                about = "workload", name
            case MoveRequest(workload=name) | CancelRequest(workload=name):
                about = "workload", name
            case DrainRequest(node=name):
                about = "node", name
            case _:
                return
        self._last.pop(about, None)
        if traceparent:
            self._last[about] = traceparent
            if len(self._last) > _REMEMBERED:
                del self._last[next(iter(self._last))]

    def of(self, fact: facts.Fact) -> str | None:
        """Return the `traceparent` for a fact that no traced event has caused directly."""
        if not self._last or (parent := self._last.get(about := _cause(fact))) is None:
            return None
        if isinstance(fact, facts.WorkloadPlaced):
            del self._last[about]
        with span(fact.TYPE, parent, fleet=self._fleet, revision=fact.revision) as traceparent:
            return traceparent


def _cause(fact: facts.Fact) -> tuple[str, str]:
    match fact:
        case facts.WorkloadEvicted(taker=str(taker)):
            return "workload", taker
        case facts.MovePlanned() if (move := fact.changes.moves[fact.id]) and move.cause == "drain":
            return "node", fact.source
        case (
            facts.WorkloadPlaced()
            | facts.WorkloadUnschedulable()
            | facts.WorkloadGranted()
            | facts.RoomReserved()
        ):
            return "workload", fact.workload
    return "", ""
