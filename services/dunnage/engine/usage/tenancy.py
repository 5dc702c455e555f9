"""Counts what each project has, and where the workloads of each priority are.

Each count is made when it is first asked for and then kept up, so a fleet that never asks pays nothing.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dunnage.engine.model.amounts import charge, is_leaving
from dunnage.engine.model.indexes import K, count
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import WorkloadRecord
from dunnage_schemas.reservations import Occupant, Reservation


class Class(NamedTuple):
    """What decides whether a lone workload may be evicted for another, and what that frees."""

    project: str | None
    priority: int
    charge: Resources


def class_of(occupant: Occupant) -> Class:
    return Class(occupant.project, occupant.priority, charge(occupant))


def is_counted(occupant: Occupant, *, staying: bool) -> bool:
    """Whether an occupant counts toward what its project has now or, with `staying`, will go on having.

    A workload that moves counts once, except that one which is replaced may run beside its successor.
    Room that the queue keeps may never come, so it makes no tenant a borrower.
    """
    if occupant.node is None or occupant.state == "expected":
        return False
    if isinstance(occupant, WorkloadRecord):
        return not staying or occupant.overdue or not is_leaving(occupant)
    if occupant.is_for_queue:
        return not staying
    if occupant.purpose == "companion":
        return False
    if occupant.origin:
        return occupant.origin.node == occupant.node
    return staying or occupant.purpose != "move" or occupant.lineage is not None


def may_be_evicted(workload: WorkloadRecord) -> bool:
    """One that is in a slot never is, since its room would only go back to the slot."""
    busy = workload.ending or workload.move or workload.migrating or workload.detached_for or workload.slot
    return workload.preemptible and workload.state in ("placed", "running") and not (workload.daemon or busy)


def _print_of(occupant: Occupant) -> int:
    role = may_be_evicted(occupant) if isinstance(occupant, WorkloadRecord) else occupant.key
    standing = role, occupant.ending, is_counted(occupant, staying=True), tuple(occupant.shared)
    # The hash of a text is well mixed, so sums of such hashes do not collide as those of tuples might.
    return hash(str(hash((occupant.node, class_of(occupant), standing))))


def _count_in(table: dict[K, dict[str, int]], key: K, amounts: Mapping[str, int], sign: int) -> None:
    counts = table.setdefault(key, {})
    for name, amount in amounts.items():
        count(counts, name, sign * amount)
    if not counts:
        del table[key]


class Tenancy:
    def __init__(
        self, workloads: Mapping[str, WorkloadRecord], reservations: Mapping[str, Reservation]
    ) -> None:
        self._workloads, self._reservations = workloads, reservations
        # The amounts by project and by whether only those that stay are meant.
        self._used: dict[tuple[str, bool], dict[str, int]] | None = None
        self._evictable: dict[int, dict[Class, dict[str, int]]] | None = None
        self._fingerprint: int | None = None

    def enter(self, occupant: Occupant, node: str, sign: int) -> None:
        if self._fingerprint is not None:
            self._fingerprint += sign * _print_of(occupant)
        if self._used is not None:
            self._enter_use(self._used, occupant, sign)
        if self._evictable is not None and isinstance(occupant, WorkloadRecord) and may_be_evicted(occupant):
            self._enter_evictable(self._evictable, occupant, node, sign)

    def used(self, projects: Iterable[str], *, staying: bool) -> dict[str, int]:
        if self._used is None:
            self._used = {}
            for occupant in self._occupants():
                self._enter_use(self._used, occupant, 1)
        total: dict[str, int] = {}
        for project in set(projects):
            for name, amount in self._used.get((project, staying), {}).items():
                total[name] = total.get(name, 0) + amount
        return total

    @property
    def evictable(self) -> Mapping[int, Mapping[Class, Mapping[str, int]]]:
        """How many workloads may be evicted, by priority, by class and then by node."""
        if self._evictable is None:
            self._evictable = {}
            for workload in filter(may_be_evicted, self._workloads.values()):
                self._enter_evictable(self._evictable, workload, workload.node or "", 1)
        return self._evictable

    @property
    def fingerprint(self) -> int:
        """A hash of what each class has on each node. It is the same after one workload replaces its like."""
        if self._fingerprint is None:
            self._fingerprint = sum(_print_of(occupant) for occupant in self._occupants() if occupant.node)
        return self._fingerprint

    def _occupants(self) -> Iterator[Occupant]:
        yield from self._workloads.values()
        yield from self._reservations.values()

    @staticmethod
    def _enter_evictable(
        evictable: dict[int, dict[Class, dict[str, int]]], workload: WorkloadRecord, node: str, sign: int
    ) -> None:
        classes = evictable.setdefault(workload.priority, {})
        _count_in(classes, class_of(workload), {node: 1}, sign)
        if not classes:
            del evictable[workload.priority]

    @staticmethod
    def _enter_use(used: dict[tuple[str, bool], dict[str, int]], occupant: Occupant, sign: int) -> None:
        if occupant.project:
            charged = charge(occupant)
            for staying in False, True:
                if is_counted(occupant, staying=staying):
                    _count_in(used, (occupant.project, staying), charged, sign)
