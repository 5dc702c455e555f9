"""Reads from the log which placements and evictions the platform has carried out."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from dunnage.engine.state import State
from dunnage_schemas.facts import Fact
from dunnage_schemas.records import WorkloadRecord


class Outcome(NamedTuple):
    kind: Literal["placed", "evicted"]
    # The workload as the order left it.
    workload: WorkloadRecord
    # The revision of the fact that gave the order.
    ordered: int


class Outcomes:
    """Holds the orders that have been logged, until a later fact shows what came of them."""

    def __init__(self) -> None:
        self._placed: dict[str, Outcome] = {}
        self._evicted: dict[str, Outcome] = {}

    def oldest_order(self) -> int | None:
        orders = (*self._placed.values(), *self._evicted.values())
        return min((order.ordered for order in orders), default=None)

    def read(self, fact: Fact, revision: int) -> Iterator[Outcome]:
        for name, record in fact.changes.workloads.items():
            yield from self._of_placement(name, record, revision)
            yield from self._of_eviction(name, record)

    def _of_placement(self, name: str, record: WorkloadRecord | None, revision: int) -> Iterator[Outcome]:
        order = self._placed.pop(name, None)
        if record is None:
            return
        if order and (order.workload.uid, order.workload.node) != (record.uid, record.node):
            order = None
        if record.state == "placed":
            self._placed[name] = order or Outcome("placed", record, revision)
        elif order and record.state == "running":
            yield order

    def _of_eviction(self, name: str, record: WorkloadRecord | None) -> Iterator[Outcome]:
        order, eviction = self._evicted.pop(name, None), record.eviction if record else None
        if order and (record is None or record.uid != order.workload.uid or (eviction and eviction.begun)):
            yield order
        if record and eviction and not eviction.begun:
            self._evicted[name] = Outcome("evicted", record, eviction.revision)


def oldest_order(state: State) -> int | None:
    """The revision of the first placement or eviction that the platform has yet to carry out."""
    placements = (state.explanations[name].revision for name in state.flagged.of("placed"))
    evictions = (state.workloads[name].eviction for name in state.flagged.of("evicted"))
    return min((*placements, *(each.revision for each in evictions if each and not each.begun)), default=None)
