"""How much the workloads that are confined to some nodes ask for, whether they are placed or wait."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.indexes import count
from dunnage.engine.model.shape import Shape, confinement_of
from dunnage_schemas.records import WorkloadRecord

# The most selections for which room is kept.
MAX_SELECTIONS = 128

# What confines some workloads, with their tolerations, and the resources that each of them asks for.
Selection = tuple[Shape, frozenset[str]]


@dataclass(slots=True)
class Requests:
    """What the workloads of one selection ask for."""

    workloads: int = 0
    # How many of them belong to a service.
    replicas: int = 0
    # The amounts are summed by resource and size class. A class is named for its least size, a power of two.
    amounts: dict[str, dict[int, int]] = field(default_factory=dict)
    # The part of those that waiting workloads ask for.
    waiting: dict[tuple[str, int], int] = field(default_factory=dict)

    def summary(self, resource: str, largest: int) -> tuple[int, int, int] | None:
        """The class of the median amount, and the sums for placed and for waiting workloads.

        Classes above `largest` fit no node and are left out. If no other is there, the result is None.
        """
        classes = sorted(item for item in self.amounts[resource].items() if item[0] <= largest)
        total, below = sum(amount for _, amount in classes), 0
        waiting = sum(self.waiting.get((resource, size), 0) for size, _ in classes)
        for size, amount in classes:
            if 2 * (below := below + amount) >= total:
                return size, total - waiting, waiting
        return None


class Selections:
    """Sums the requests by selection. It counts nothing until it is first asked, to spare other processes."""

    def __init__(self, workloads: Mapping[str, WorkloadRecord]) -> None:
        self.requests: dict[Selection, Requests] = {}
        self._workloads = workloads
        # The selections whose requests have changed since `take_changes`. None until its first call.
        self._changed: set[Selection] | None = None
        # The selections by the number of binary digits in their count of workloads.
        self._by_magnitude: dict[int, set[Selection]] = {}

    def enter(self, workload: WorkloadRecord, sign: int) -> None:
        if self._changed is None or (selection := selection_of(workload)) is None:
            return
        requests = self.requests.get(selection) or self.requests.setdefault(selection, Requests())
        for name, amount in charge(workload).items():
            if amount:
                size = 1 << amount.bit_length() - 1
                count(requests.amounts.setdefault(name, {}), size, sign * amount)
                if workload.node is None:
                    count(requests.waiting, (name, size), sign * amount)
        before, after = requests.workloads.bit_length(), (requests.workloads + sign).bit_length()
        requests.workloads += sign
        requests.replicas += sign * bool(workload.service)
        if before != after:
            self._by_magnitude.get(before, set()).discard(selection)
            if after:
                self._by_magnitude.setdefault(after, set()).add(selection)
            else:
                del self.requests[selection]
        self._changed.add(selection)

    def take_changes(self) -> set[Selection]:
        """The selections that have changed since the last call. There can be only one caller."""
        if self._changed is None:
            self._changed = set()
            for workload in self._workloads.values():
                self.enter(workload, 1)
        changed, self._changed = self._changed, set()
        return changed

    def common(self) -> set[Selection]:
        """All of them or, if they are too many, those with at least 2 workloads, or at least 4, and so on."""
        common: set[Selection] = set()
        for _, selections in sorted(self._by_magnitude.items(), reverse=True):
            if len(common) + len(selections) > MAX_SELECTIONS:
                break
            common |= selections
        return common


def selection_of(workload: WorkloadRecord) -> Selection | None:
    """A workload's selection. A placed daemon and a waiting successor have none, since they add no demand."""
    if (confinement := confinement_of(workload)) is None or workload.ballast or workload.blocked:
        return None
    if workload.daemon if workload.node else workload.move:
        return None
    asked = frozenset(name for name, amount in charge(workload).items() if amount)
    return (confinement._replace(tolerations=workload.tolerations), asked) if asked else None
